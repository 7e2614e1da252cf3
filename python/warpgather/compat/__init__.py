"""warpgather's operators behind the interfaces of other libraries."""

from warpgather.compat import _finder

__all__ = ["install"]


def install() -> None:
    """Makes old extensions' import names, and libraries' sampling functions, lead to warpgather.

    It imports none of them: each is changed when the program imports it, or now if it already has.
    The rest of an installed package stays as it is. It lasts for this process, and a second call
    changes nothing. Each change is logged to the logger `warpgather`, at the level INFO.
    """
    _finder.installed()
