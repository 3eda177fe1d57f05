"""Checks that need a build of their own: python -m tests.prove [check ...]

The CPU kernels must be built already. All work is on copies under build/prove.
"""

import sys
import time

from tests.prove import cpu, cuda, installs

DEFAULT = [cpu.check_memory, cuda.check_compile, cuda.check_sanitize]
SLOW = [cpu.check_clang, cpu.check_old_x86, cpu.check_arm, installs.check_installs]
SLOW += [cuda.check_orders, cuda.check_mutants, cuda.check_barriers]
CHECKS = {check.__name__.removeprefix("check_"): check for check in DEFAULT + SLOW}
GROUPS = {name: [check] for name, check in CHECKS.items()} | {"default": DEFAULT, "slow": SLOW}

if set(sys.argv[1:]) - set(GROUPS):
    lines = [f"{name:10}{check.__doc__}{' (slow)' * (check in SLOW)}" for name, check in CHECKS.items()]
    sys.exit("\n".join([__doc__, *lines, "slow      all the slow ones; the others are the default"]))
for check in (check for name in sys.argv[1:] or ["default"] for check in GROUPS[name]):
    print(check.__name__.removeprefix("check_"), flush=True)
    started = time.monotonic()
    check()
    print(f"  passed in {time.monotonic() - started:.0f} s", flush=True)
