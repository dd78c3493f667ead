"""`cache`: see what the cache holds, or empty it."""

from json import dumps

from steadygpt.data import cache as store
from steadygpt.runs.kept_code import code_root
from steadygpt.support import display
from steadygpt.support.files import cache_root


def cache(*, clear: bool = False, json: bool = False) -> None:
    """Show the size of the cache of tokens and downloads, or clear it.

    Example: steadygpt cache --clear

    Args:
        clear: Remove it all. Runs and their code are not touched, and rebuild what they need.
        json: Print one JSON object.
    """
    freed = sum(store.sizes().values())
    if clear:
        store.clear()
    sizes = store.sizes()
    total = sum(sizes.values())
    if json:
        places = {"path": str(cache_root()), "code_path": str(code_root())}
        print(dumps(places | {"bytes": total, "sections": sizes}))
    elif clear:
        print(f"Removed {display.size(freed - total)} from {cache_root()}.")
    else:
        print(f"{cache_root()}: {display.size(total)}")
        for section, count in sizes.items():
            if count:
                print(f"  {section:<14}{display.size(count):>10}")
        print(f"The code of this machine's runs is kept apart, in {code_root()}")
