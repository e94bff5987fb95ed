import os

from hypothesis import HealthCheck, settings

import tests.conftest  # noqa: F401  # It keeps seeded examples the same in any order of tests.

# Seeded, unless HYPOTHESIS_PROFILE=deep asks for a long random search.
_untimed = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("seeded", derandomize=True, **_untimed)
settings.register_profile("deep", max_examples=3000, **_untimed)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
