"""A run whose every name tries to be markup, a script or a formula."""

import json

from lanework.engine import Run
from lanework.workbench.store import recorded_run

MARKUP = '=1+1 </script><img src=x onerror="window.broken=1"> <b>*a*</b> [b](c) | `d` %{x}'


def hostile_run():
    text = recorded_run("branchy-depth-1-branches-3-b512").model_dump_json().replace('"stem"', json.dumps(MARKUP))
    return Run.model_validate_json(text).model_copy(update={"title": MARKUP, "notes": (MARKUP,)})
