package pod

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/cri/spec"
)

// others is what controllers, operators and scripts have done to the objects that pods depend on.
type others struct {
	// version is that of the ConfigMap and the Secret.
	version                     int
	configMapGone, secretBinary bool
	// noAddresses is read without the world's lock.
	noAddresses atomic.Bool
	// quiet ends what they have set going.
	quiet bool
}

const otherConditionType = "example.com/checked"

// otherCondition returns the message of the condition that another writer keeps.
func otherCondition(status *v1.PodStatus) string {
	for _, c := range status.Conditions {
		if c.Type == otherConditionType {
			return c.Message
		}
	}
	return ""
}

// variables take values from all that others can change.
func variables() []v1.EnvVar {
	object := v1.LocalObjectReference{Name: "settings"}
	return []v1.EnvVar{
		{Name: "A", ValueFrom: &v1.EnvVarSource{ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: object, Key: "a"}}},
		{Name: "SECRET", ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: object, Key: "a"}}},
		{Name: "B", ValueFrom: &v1.EnvVarSource{ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: object, Key: "b"}}},
		{Name: "HOST_IP", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "status.hostIP"}}},
	}
}

// interfere may set someone else to work, beside whatever the director does next.
func (d *director) interfere(name string) {
	if d.luck == nil || d.luck.IntN(2) == 0 {
		return
	}
	deed := pick(d.luck, "annotate", "set a condition", "edit the objects", "break the objects", "edit the Node", "remove files", "remove files", "remove the cgroup")
	pace := 1 + upTo(d.luck, pick(d.luck, 10*time.Millisecond, 125*time.Millisecond))
	d.do(func() { d.record(entry{what: "* OTHERS " + strings.ToUpper(deed), subject: name}) })
	switch deed {
	case "annotate", "set a condition":
		d.repeat(8, pace, func() { d.scribble(name, deed) })
	case "edit the objects":
		d.repeat(8, pace, func() { d.editObjects(false, false) })
	case "break the objects":
		gone := d.luck.IntN(2) == 0
		d.repeat(1, pace, func() { d.editObjects(gone, !gone) })
	case "edit the Node":
		d.do(func() { d.setAddresses(d.noAddresses.Load()) })
	case "remove files":
		logsToo := d.luck.IntN(2) == 0
		d.repeat(1, pace, func() { d.removeFiles(name, logsToo) })
	case "remove the cgroup":
		d.do(func() {
			if pod := d.pods[name]; pod != nil {
				d.lives[pod.UID].losesCgroup = true
			}
		})
	}
}

// repeat does something under the world's lock, so many times or until the others are quiet.
func (w *world) repeat(times int, pace time.Duration, deed func()) {
	time.AfterFunc(pace, func() {
		w.do(func() {
			if w.quiet {
				return
			}
			if deed(); times > 1 {
				w.repeat(times-1, pace, deed)
			}
		})
	})
}

// stopOthers leaves the objects and the Node as pods need them.
func (d *director) stopOthers() {
	d.do(func() {
		d.quiet = true
		if d.configMapGone || d.secretBinary {
			d.editObjects(false, false)
		}
		if d.noAddresses.Load() {
			d.setAddresses(true)
		}
	})
}

// scribble changes a pod and not its spec.
func (w *world) scribble(name, deed string) {
	pod := w.pods[name].DeepCopy()
	if pod == nil {
		return
	}
	if deed == "annotate" {
		pod.Annotations = map[string]string{"seen": w.nextID()}
	} else {
		pod.Status.Conditions = append(slices.DeleteFunc(pod.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == otherConditionType }),
			v1.PodCondition{Type: otherConditionType, Status: v1.ConditionTrue, Message: w.nextID()})
	}
	w.store(name, pod)
}

func (w *world) editObjects(configMapGone, secretBinary bool) {
	w.version, w.configMapGone, w.secretBinary = w.version+1, configMapGone, secretBinary
	if w.agent != nil {
		for _, wake := range w.agent.followers {
			wake()
		}
	}
}

func (w *world) setAddresses(has bool) {
	if w.noAddresses.Store(!has); w.pool != nil {
		w.pool.NodeChanged()
	}
}

// removeFiles does what a careless clean-up script would.
func (w *world) removeFiles(name string, logsToo bool) {
	pod := w.pods[name]
	if pod == nil {
		return
	}
	w.record(entry{what: "  FILES ARE REMOVED of", subject: string(pod.UID), outcome: fmt.Sprint("logs: ", logsToo)})
	w.lives[pod.UID].tidied = time.Now()
	// The agent may be writing there, and a script would not mind.
	_ = os.RemoveAll(w.root + "/pods/" + string(pod.UID))
	if logsToo {
		_ = os.RemoveAll(spec.PodLogDir(w.root+"/logs", pod.Namespace, pod.Name, pod.UID))
	}
}

// removeEmptyCgroup spares one that a call under way may be about to use.
func (w *world) removeEmptyCgroup(uid types.UID) {
	inUse := slices.ContainsFunc(w.sandboxes, func(s *fakeSandbox) bool { return s.uid() == uid && s.ready() })
	if life := w.lives[uid]; life.losesCgroup && !inUse && len(w.running(uid)) == 0 && w.pending == 0 && !w.late {
		w.record(entry{what: "  THE CGROUP IS REMOVED of", subject: string(uid)})
		life.losesCgroup = false
		delete(w.cgroups, uid)
	}
}

// checkStatusArrives gives a settled pod a new status to write, while another writer edits it twice in each round trip.
func (d *director) checkStatusArrives(name string) {
	const roundTrip, roundTrips = 100 * time.Millisecond, 20
	d.do(func() {
		d.apiDelay, d.quiet = roundTrip, false
		d.repeat(4*roundTrips, roundTrip/2, func() { d.scribble(name, "annotate") })
	})
	d.edit(name, func(*v1.Pod) {})
	d.pass(roundTrips * roundTrip)
	d.do(func() {
		if pod := d.pods[name]; pod != nil && pod.Status.ObservedGeneration != pod.Generation {
			d.violate(statusArrives, "that of %s has not within %d round trips", pod.UID, roundTrips)
		}
		d.quiet = true
	})
}
