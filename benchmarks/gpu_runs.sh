#!/usr/bin/env bash
# The measurements that need a GPU, most valuable first. Results go to results/. Interrupt it at any time: a second
# call resumes. Usage, from the project's root: benchmarks/gpu_runs.sh DATA_DIRECTORY [JOB_COUNT]
set -euo pipefail
python=${PYTHON:-python}
options=(--data "$1" --out results --yes)
digit_options=("${options[@]}" --jobs "${2:-8}")

[ -f results/gpu-check.json ] || "$python" -m tests.checks.gpu --output gpu-check.json
[ -f results/gpu-check.json ] || mv gpu-check.json results/

"$python" -m reproduce table 1 --seeds 0 --rows ucat-srdc "${digit_options[@]}"
"$python" -m reproduce table 1 --seeds 0 --rows ucat-srdc,satft-quapl-srdc,supervised,ucat-released "${digit_options[@]}"
"$python" -m reproduce table 1 "${digit_options[@]}"
for task in A:W W:D D:A A:D D:W W:A; do
    "$python" -m reproduce table 2 --seeds 0 --rows ucat-srdc --tasks "$task" "${options[@]}"
done
