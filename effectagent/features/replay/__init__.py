"""Recording a run, and answering its calls again from the recording."""
