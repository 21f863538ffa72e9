"""Real libraries, unmodified, under `check_torch`. `make field` runs this package.

A case is a plain function in `cases/` that uses a library as its users do, and asserts its values. It imports
the library itself, so that the import is checked too. `@case` says what the verdict must be:

    @case("timm==1.0.32", plant=Edit("timm.data.loader", "current.wait_stream(stream)", "pass"))
    def prefetching(): ...

    @case("timm==1.0.15", finds=("use-after-free", "loader.py"), fix=Edit(...), stall=Edit(...))
    def old_prefetching(): ...

A clean case must give a finding once its `plant` is in. One with a finding must be clean once its `fix` is
in. Releases are pinned in `requirements/`.
"""

from tests.field.declaring import SLEEP, Edit, case

__all__ = ["SLEEP", "Edit", "case"]
