"""`matinee export`."""

from .flags import Parser


def main(arguments: list[str]) -> None:
    parser = Parser("export", usage="%(prog)s DIR FILE.onnx [flags]")
    parser.add_argument("folder", metavar="DIR", help="the run folder")
    parser.add_argument("path", metavar="FILE.onnx")
    parser.add_argument("--unity", action="store_true", help="the form that ML-Agents loads")
    parser.add_argument(
        "--engine", choices=("sentis", "barracuda"), help="Unity's engine; buffer sensors need it"
    )
    parser.add_argument("--sample", action="store_true", help="add the output sampled_action")
    parser.add_argument(
        "--no-check", dest="check", action="store_false", help="write the file without testing it"
    )
    parser.add_argument("--best", action="store_true", help="the best policy, not the latest")
    parser.add_agent_flag()
    flags = parser.read(arguments)

    from ..export import to_onnx
    from ..training.loading import load

    policy = load(flags.pop("folder"), flags.pop("agent", None), best=flags.pop("best", False))
    print(f"Wrote {to_onnx(policy, **flags)}")
