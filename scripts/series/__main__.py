"""Maintain the fork's patch series against trl. See docs/maintaining.md."""

import argparse
import sys
from pathlib import Path

from . import SeriesError, rebase, upstream, vendor
from .check import check
from .project import COMMAND, Project
from .submit import submit, try_all
from .verify import verify


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")

    def verb(name: str, text: str) -> argparse.ArgumentParser:
        return verbs.add_parser(name, help=text, description=text)

    apply = verb("apply", "build trl_fork/vendor/ from the pin and patches/")
    apply.add_argument("--force", action="store_true", help="discard unexported work")
    verb("export", "write patches/ from the commits in trl_fork/vendor/")
    verb("check", "fail unless the pin, the patches and trl_fork/vendor/ agree")
    verb("status", "list the patches")
    verb("outdated", "print the version of the newest release, unless the series is on it")

    move = verb("rebase", "move the series to another trl release")
    target = move.add_mutually_exclusive_group()
    target.add_argument("version", nargs="?", metavar="VERSION", help="default: the newest release")
    target.add_argument("--wheel", type=Path, metavar="PATH", help="take the release from this wheel")
    target.add_argument("--continue", dest="resume", action="store_true", help="go on after a conflict or a failure")
    target.add_argument("--abort", action="store_true", help="give up the rebase in progress")
    move.add_argument("--carry", action="append", default=[], metavar="PATH", help="keep a path that upstream removed")
    move.add_argument("--dry-run", action="store_true", help="only report what would happen")
    move.add_argument("--no-test", action="store_true", help="do not run the tests after merging")

    prove = verb("verify", "prove that each patch's test fails without it and passes with it")
    prove.add_argument("patches", nargs="*", metavar="PATCH", help="number, file or part of a subject (default: all)")
    send = verb("submit", "prepare a patch and its dependencies as an upstream pull request")
    send.add_argument("patch", nargs="?", metavar="PATCH", help="number, file or part of a subject (default: try all)")
    send.add_argument("--into", type=Path, metavar="TRL_CHECKOUT", help="also make a branch in this clone of trl")
    return parser


def _status(project: Project) -> None:
    pin = project.pin()
    print(f"trl {pin.release.version}", *(f"{path} from {r.version}" for path, r in pin.carried.items()), sep=", ")
    for number, patch in enumerate(project.patches() + project.offers(), 1):
        place = " (in the outbox)" if patch.path.parent.name == "outbox" else ""
        print(f"\n{number:4}  {patch.subject}{place}")
        print(f"      files      {', '.join(file for file in patch.files if file not in patch.tests)}")
        print(f"      size       +{len(patch.lines('+', 'trl/'))} -{len(patch.lines('-', 'trl/'))}")
        print(f"      test       {', '.join(patch.tests) or 'none'}")
        print(f"      forwarded  {', '.join(patch.message.values('Forwarded')) or 'not stated'}")


def _run(project: Project, args: argparse.Namespace) -> None:
    match args.verb:
        case "apply":
            vendor.apply(project, args.force)
            print(f"Built trl_fork/vendor/: trl {project.pin().release.version}, {len(project.patches())} patches.")
        case "export":
            vendor.export(project)
            print(f"Wrote {len(project.patches())} patches.")
        case "outdated":
            newest = upstream.resolve(project.pin(), None, None).version
            print("" if newest == project.pin().release.version else newest)
        case "check":
            check(project)
            print(f"The pin and {len(project.patches())} patches agree.")
        case "status":
            _status(project)
        case "rebase" if args.dry_run and (args.abort or args.resume):
            raise SeriesError("--dry-run does not go with --continue or --abort.")
        case "rebase" if args.abort:
            rebase.abort(project)
        case "rebase" if args.resume:
            rebase.resume(project, not args.no_test)
        case "rebase":
            rebase.start(project, args.version, args.wheel, args.carry, args.dry_run, not args.no_test)
        case "verify":
            verify(project, args.patches)
        case "submit" if args.patch is None:
            try_all(project)
        case "submit":
            submit(project, args.patch, args.into)


def main() -> int:
    try:
        _run(Project(), _parser().parse_args())
    except BrokenPipeError:
        return 0
    except (SeriesError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
