"""`stepscope label`"""

import argparse

from stepscope.cli.output import DONE
from stepscope.errors import InputError
from stepscope.store import open_store


def execute(args: argparse.Namespace) -> int:
    texts = [text for text in (args.name, args.notes, *args.tag, *args.untag) if text is not None]
    if not texts:
        raise InputError("There is nothing to change. Give --name, --notes, --tag or --untag.")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise InputError("A label is not valid text. Give it in UTF-8.") from None
    store = open_store()
    for run in [store.run(run_id) for run_id in args.runs]:
        if args.name is not None:
            store.rename(run.id, args.name)
        if args.notes is not None:
            store.set_notes(run.id, args.notes)
        store.set_tags(run.id, [tag for tag in (*run.tags, *args.tag) if tag not in args.untag])
    return DONE
