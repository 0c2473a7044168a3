package pod

import (
	"fmt"
	"math/rand/v2"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/podspec"
)

// inventRestartOfAll gives a few pods a container that crashes, and a rule to restart all containers when it does.
// It has its own dice, so that it changes no other history.
func (d *director) inventRestartOfAll(pod *v1.Pod) {
	var dice *rand.Rand
	d.do(func() { dice = d.dice("restart all", string(pod.UID)) })
	if d.luck == nil || dice.IntN(5) != 0 {
		return
	}
	var all []*v1.Container
	for c := range podspec.Containers(pod) {
		all = append(all, c)
	}
	dice.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	for _, c := range all[:min(len(all), pick(dice, 1, 1, 2))] {
		var acts conduct
		if _, err := fmt.Sscan(c.Command[0], &acts.lasts, &acts.code, &acts.crashes, &acts.lingers, &acts.termCode); err != nil {
			d.t.Fatal(err)
		}
		acts.crashes = pick[uint32](dice, 1, 1, 2, 3)
		c.Command, c.RestartPolicy = acts.command(), new(v1.ContainerRestartPolicy(podspec.RestartPolicy(pod, c.Name)))
		c.RestartPolicyRules = slices.Insert(c.RestartPolicyRules, 0, v1.ContainerRestartRule{
			Action:    v1.ContainerRestartRuleActionRestartAllContainers,
			ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: v1.ContainerRestartRuleOnExitCodesOpIn, Values: pick(dice, []int32{1}, []int32{1, 137, 255})},
		})
	}
}

func restartsAll(c *v1.Container, code int32) bool {
	rules := c.RestartPolicyRules
	return len(rules) > 0 && rules[0].Action == v1.ContainerRestartRuleActionRestartAllContainers && slices.Contains(rules[0].ExitCodes.Values, code)
}

// triggers returns the exited instances of a pod that ask for all its containers to restart.
func (w *world) triggers(uid types.UID) (found []*fakeContainer) {
	for _, c := range w.containers {
		if c.uid() != uid || c.FinishedAt == 0 {
			continue
		}
		if own, _ := podspec.Container(w.lives[uid].pod, c.name()); restartsAll(own, c.ExitCode) {
			found = append(found, c)
		}
	}
	return found
}

// checkRemoval judges the removal of an instance. That of a pod's last trigger has the pod begin again.
func (w *world) checkRemoval(c *fakeContainer) {
	if !slices.Equal(w.triggers(c.uid()), []*fakeContainer{c}) {
		return
	}
	life := w.lives[c.uid()]
	live := w.inAPI(life.pod) && life.pod.DeletionTimestamp == nil && life.safe
	for name, run := range life.latest {
		if _, role := podspec.Container(life.pod, name); role == podspec.Ephemeral {
			continue
		}
		if live && run != c && !run.unforeseen && slices.Contains(w.containers, run) {
			w.violate(restartOfAll, "%s was removed before %s", c.Id, run.Id)
		}
		run.superseded = true
	}
	for own, role := range podspec.Containers(life.pod) {
		if role != podspec.Ephemeral {
			delete(life.processes, own.Name)
		}
	}
	for _, s := range w.sandboxes {
		if s.uid() == c.uid() {
			clear(s.begun)
			clear(s.passed)
		}
	}
}

// checkSuccess judges a pod that is about to be shown as Succeeded.
func (w *world) checkSuccess(pod *v1.Pod) {
	for _, c := range pod.Spec.Containers {
		if run := w.lives[pod.UID].latest[c.Name]; run != nil && run.superseded && pod.DeletionTimestamp == nil {
			w.violate(restartOfAll, "%s succeeded, and %s has not run again", pod.UID, c.Name)
		}
	}
}
