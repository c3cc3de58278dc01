from .lanes import CompiledLanes as CompiledLanes
from .lanes import HostLanes as HostLanes
from .lanes import Step as Step
from .make import is_compiled as is_compiled
from .make import lanes_of as lanes_of
from .make import make_env as make_env
from .make import video_args as video_args
from .settings import EnvSettings as EnvSettings
