"""`stepscope label`"""

import argparse

from stepscope.cli.output import DONE
from stepscope.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="The ids of the runs.")
    parser.add_argument("--name", help="A new name; an empty one removes it.")
    parser.add_argument("--notes", help="Text that replaces the notes.")
    parser.add_argument("--tag", action="append", default=[], help="Add a tag. May be repeated.")
    parser.add_argument("--untag", action="append", default=[], metavar="TAG", help="Remove a tag.")


def execute(args: argparse.Namespace) -> int:
    from stepscope.store import open_store

    texts = [text for text in (args.name, args.notes, *args.tag, *args.untag) if text is not None]
    if not texts:
        raise InputError("There is nothing to change. Give --name, --notes, --tag or --untag.")
    if not all(map(str.strip, args.tag)):
        raise InputError("A tag is empty. Give it some text, or leave it out.")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise InputError("A label is not valid text. Give it in UTF-8.") from None
    store = open_store()
    for run in [store.run(run_id) for run_id in args.runs]:
        store.edit_labels(
            run.id, name=args.name, notes=args.notes, add_tags=args.tag, remove_tags=args.untag
        )
    return DONE
