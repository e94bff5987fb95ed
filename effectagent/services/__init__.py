"""The Protocols that an interpreter provides. Each method returns an effect."""

from effectagent.services.core import Approval as Approval
from effectagent.services.core import Compaction as Compaction
from effectagent.services.core import Events as Events
from effectagent.services.core import Loop as Loop
from effectagent.services.core import Model as Model
from effectagent.services.core import Opening as Opening
from effectagent.services.core import Remote as Remote
from effectagent.services.core import Sessions as Sessions
from effectagent.services.core import SystemPrompt as SystemPrompt
from effectagent.services.core import Tasks as Tasks
from effectagent.services.core import Tokens as Tokens
from effectagent.services.helpers import OPERATOR as OPERATOR
from effectagent.services.helpers import holding as holding
from effectagent.services.helpers import is_answered as is_answered
from effectagent.services.helpers import main_only as main_only
from effectagent.services.helpers import owned as owned
from effectagent.services.helpers import owner_of as owner_of
from effectagent.services.seams import Background as Background
from effectagent.services.seams import Bugs as Bugs
from effectagent.services.seams import Durable as Durable
from effectagent.services.seams import Mending as Mending
from effectagent.services.seams import Move as Move
from effectagent.services.seams import Profiles as Profiles
from effectagent.services.seams import Programs as Programs
from effectagent.services.seams import Refusals as Refusals
from effectagent.services.seams import Review as Review
from effectagent.services.seams import Rewinds as Rewinds
from effectagent.services.seams import Secrets as Secrets
from effectagent.services.seams import Shortlist as Shortlist
from effectagent.services.storage import Memory as Memory
from effectagent.services.storage import Store as Store
from effectagent.services.system import Exit as Exit
from effectagent.services.system import Files as Files
from effectagent.services.system import Location as Location
from effectagent.services.system import Project as Project
from effectagent.services.system import Shell as Shell
from effectagent.services.tools import Catalog as Catalog
from effectagent.services.tools import Mcp as Mcp
from effectagent.services.tools import Questions as Questions
from effectagent.services.tools import Steps as Steps
from effectagent.services.tools import Tool as Tool
from effectagent.services.tools import ToolContext as ToolContext
from effectagent.services.tools import ToolOutput as ToolOutput
from effectagent.services.tools import Tools as Tools
from effectagent.services.tools import supplied as supplied

# Type checkers cannot follow this, and go by the `as` above.
vars()["__all__"] = [k for k, v in vars().items() if k[0].isalpha() and not hasattr(v, "__file__")]
