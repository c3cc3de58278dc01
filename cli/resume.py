"""`matinee resume`."""

from ..training.settings import CHANGEABLE, RunSettings
from ..utils.settings import hints
from .flags import Parser
from .train import AGENTS, show_results


def main(arguments: list[str]) -> None:
    parser = Parser("resume", usage="%(prog)s DIR [flags]")
    parser.add_argument("folder", metavar="DIR", help="the run folder")
    parser.add_agent_flag()
    parser.add_argument("--env", help="the environment, if the run's own was code")
    parser.add_settings("what may change; by default, as recorded", RunSettings, CHANGEABLE)
    recorded = [name for kind in (RunSettings, *AGENTS.values()) for name in hints(kind)]
    reason = "cannot change when a run resumes. Start a new run with --init-from"
    flags = parser.read(arguments, dict.fromkeys(set(recorded) - set(CHANGEABLE), reason))

    from ..training.run import resume

    show_results(resume(**flags))
