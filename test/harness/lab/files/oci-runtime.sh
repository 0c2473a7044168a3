#!/bin/sh
# Runs PROGRAM without what a lab's host may not grant, and CRI-O has no setting to leave out: a lower OOM score, and
# limits on huge pages.
for argument; do
	if [ "$previous" = --bundle ]; then
		read -r own </proc/self/oom_score_adj
		sed -i -E 's/("oomScoreAdj": ?)-[0-9]+/\1'"$own"'/; s/"hugepageLimits"/"unusedHugepageLimits"/' "$argument/config.json"
	fi
	previous=$argument
done
exec PROGRAM "$@"
