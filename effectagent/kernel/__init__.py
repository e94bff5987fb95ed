"""Effects, services, layers and combinators. Nothing here knows of agents, or does I/O."""

from effectagent.kernel.calls import Clock as Clock
from effectagent.kernel.calls import Entropy as Entropy
from effectagent.kernel.calls import Scheduler as Scheduler
from effectagent.kernel.calls import service as service
from effectagent.kernel.combinators import TimedOut as TimedOut
from effectagent.kernel.combinators import at_once as at_once
from effectagent.kernel.combinators import attempt as attempt
from effectagent.kernel.combinators import blocking as blocking
from effectagent.kernel.combinators import bracket as bracket
from effectagent.kernel.combinators import catch as catch
from effectagent.kernel.combinators import ensuring as ensuring
from effectagent.kernel.combinators import from_future_result as from_future_result
from effectagent.kernel.combinators import from_result as from_result
from effectagent.kernel.combinators import gather as gather
from effectagent.kernel.combinators import race as race
from effectagent.kernel.combinators import resuming as resuming
from effectagent.kernel.combinators import shield as shield
from effectagent.kernel.combinators import sleep as sleep
from effectagent.kernel.combinators import timeout as timeout
from effectagent.kernel.effects import Call as Call
from effectagent.kernel.effects import Do as Do
from effectagent.kernel.effects import Effect as Effect
from effectagent.kernel.effects import MissingService as MissingService
from effectagent.kernel.effects import effect as effect
from effectagent.kernel.effects import fail as fail
from effectagent.kernel.effects import finish as finish
from effectagent.kernel.effects import is_effect_function as is_effect_function
from effectagent.kernel.effects import is_failure as is_failure
from effectagent.kernel.effects import is_mistake as is_mistake
from effectagent.kernel.effects import mistake as mistake
from effectagent.kernel.effects import succeed as succeed
from effectagent.kernel.interpreter import Interpreter as Interpreter
from effectagent.kernel.interpreter import Layer as Layer
from effectagent.kernel.interpreter import around as around
from effectagent.kernel.interpreter import guard as guard
from effectagent.kernel.interpreter import intercept as intercept
from effectagent.kernel.interpreter import locally as locally
from effectagent.kernel.interpreter import provide as provide
from effectagent.kernel.interpreter import provided as provided
from effectagent.kernel.places import Place as Place
from effectagent.kernel.places import at_top as at_top
from effectagent.kernel.places import placed as placed
from effectagent.kernel.places import within as within
from effectagent.kernel.tasks import Task as Task
from effectagent.kernel.tasks import spawn as spawn
from effectagent.kernel.tasks import starter as starter
from effectagent.kernel.tasks import stop as stop
from effectagent.kernel.tasks import wait_for_any as wait_for_any

# Type checkers cannot follow this, and go by the `as` above.
vars()["__all__"] = [k for k, v in vars().items() if k[0].isalpha() and not hasattr(v, "__file__")]
