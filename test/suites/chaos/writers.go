package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/labtest"
)

const (
	writeInterval = 125 * time.Millisecond
	// statusLimit bounds the way of a status to the API server, on a node that has no fault but writers and delay.
	statusLimit = 30 * time.Second
)

// foreignFields are what one writer has on an object, all under its key.
type foreignFields struct{ annotation, label, condition string }

// A writer edits one pod or Node as a busy controller does. Nobody else uses its key,
// so each reply must hold just what it has written.
type writer struct {
	object  string
	key     string
	patch   func(ctx context.Context, patch []byte, subresource ...string) (foreignFields, error)
	edits   int
	written foreignFields
}

func (r *run) podWriter(name, key string) *writer {
	return &writer{object: "pod " + name, key: key, patch: func(ctx context.Context, patch []byte, subresource ...string) (foreignFields, error) {
		pod, err := r.pods().Patch(ctx, name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, subresource...)
		if err != nil {
			return foreignFields{}, err
		}
		has := foreignFields{annotation: pod.Annotations[key], label: pod.Labels[key]}
		for _, c := range pod.Status.Conditions {
			if string(c.Type) == key {
				has.condition += c.Message
			}
		}
		return has, nil
	}}
}

func (r *run) nodeWriter(name, key string) *writer {
	return &writer{object: "Node " + name, key: key, patch: func(ctx context.Context, patch []byte, subresource ...string) (foreignFields, error) {
		object, err := r.cluster.Client.CoreV1().Nodes().Patch(ctx, name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, subresource...)
		if err != nil {
			return foreignFields{}, err
		}
		return foreignFields{object.Annotations[key], object.Labels[key], conditionMessage(object, v1.NodeConditionType(key))}, nil
	}}
}

func conditionMessage(object *v1.Node, kind v1.NodeConditionType) (message string) {
	for _, c := range object.Status.Conditions {
		if c.Type == kind {
			message += c.Message
		}
	}
	return message
}

// write makes the next edit: of eight, one is of the condition, one of the label, and the rest of the annotation.
func (w *writer) write(ctx context.Context, b *results) error {
	w.edits++
	value := fmt.Sprint(w.edits)
	var patch string
	var subresource []string
	switch w.edits % 8 {
	case 1:
		w.written.condition, subresource = value, []string{"status"}
		patch = `{"status":{"conditions":[{"type":%q,"status":"True","message":%q}]}}`
	case 5:
		w.written.label, patch = value, `{"metadata":{"labels":{%q:%q}}}`
	default:
		w.written.annotation, patch = value, `{"metadata":{"annotations":{%q:%q}}}`
	}
	has, err := w.patch(ctx, fmt.Appendf(nil, patch, w.key, value), subresource...)
	if apierrors.IsNotFound(err) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("edit %s: %w", w.object, err)
	}
	b.count("edits of pods and Nodes by other writers", 1)
	b.problem(labtest.Want(has == w.written, "%s has %+v under %s, where another writer had put %+v", w.object, has, w.key, w.written))
	w.written = has
	return nil
}

// whileRepeating calls step at each writeInterval, until work returns.
func whileRepeating(ctx context.Context, step, work func() error) error {
	working, stop := context.WithCancel(ctx)
	defer stop()
	ended := make(chan error)
	go func() {
		ticker := time.NewTicker(writeInterval)
		defer ticker.Stop()
		var err error
		for ; err == nil && working.Err() == nil; <-ticker.C {
			err = step()
		}
		ended <- err
	}()
	err := work()
	stop()
	return errors.Join(err, <-ended)
}

func (r *run) writeAll(ctx context.Context, writers ...*writer) error {
	failures := make(chan error)
	for _, w := range writers {
		go func() { failures <- w.write(ctx, &r.results) }()
	}
	var err error
	for range writers {
		err = errors.Join(err, <-failures)
	}
	return err
}

// otherWriters returns a step that edits a Node and its pods for a while, during the other faults too.
func (r *run) otherWriters(n *node) func(context.Context, *rand.Rand) error {
	const key = "chaos.example/background"
	ofNode, ofPods := r.nodeWriter(n.Name, key), map[string]*writer{}
	// The pod that moveEndpoint edits is left out, to spare a small machine.
	selector := metav1.ListOptions{FieldSelector: "spec.nodeName=" + n.Name + ",metadata.name!=" + n.steady[1].Name}
	step := func(ctx context.Context) error {
		if ofNode.edits%4 == 0 {
			list, err := r.pods().List(ctx, selector)
			if err != nil {
				return err
			}
			known := ofPods
			ofPods = map[string]*writer{}
			for _, pod := range list.Items {
				if ofPods[pod.Name] = known[pod.Name]; known[pod.Name] == nil {
					ofPods[pod.Name] = r.podWriter(pod.Name, key)
				}
			}
		}
		return r.writeAll(ctx, append(slices.Collect(maps.Values(ofPods)), ofNode)...)
	}
	return func(ctx context.Context, random *rand.Rand) error {
		err := whileRepeating(ctx, func() error { return step(ctx) }, func() error { return pause(ctx, random, 5*time.Second, 20*time.Second) })
		return errors.Join(err, pause(ctx, random, 10*time.Second, 30*time.Second))
	}
}

// changeDelay gives a node another distance from the API server, which it keeps through the other faults.
func (r *run) changeDelay(ctx context.Context, n *node, random *rand.Rand) error {
	choices := []time.Duration{0, 20 * time.Millisecond, 100 * time.Millisecond, 250 * time.Millisecond}
	n.killLock.Lock() // competeForWrites sets a delay of its own
	err := n.Delay(ctx, choices[random.IntN(len(choices))])
	n.killLock.Unlock()
	r.results.count("changes of the delay to the API server", 1)
	return errors.Join(err, pause(ctx, random, 10*time.Second, 40*time.Second))
}

// competeForWrites has writers edit a pod and the Node more often than the agent can reach the API server.
// Each change of their statuses must arrive all the same.
func (r *run) competeForWrites(ctx context.Context, n *node, random *rand.Rand) error {
	const key = "chaos.example/contest"
	release, err := r.suspendKills(ctx, n) // a new agent's first write may win by luck
	if err != nil {
		return err
	}
	defer release()
	if err := n.Delay(ctx, time.Duration(400+random.IntN(100))*time.Millisecond); err != nil {
		return err
	}
	name := n.newName()
	cue := journalDir + "/" + name + ".unready"
	app := container("app", labtest.Idle)
	app.ReadinessProbe = labtest.ExecProbe(`[ ! -e "/journal/$POD.unready" ]`)
	// That it turns Ready shows that the fault before this one has worn off.
	if _, err := r.startPod(ctx, newPod(name, n, app)); err != nil {
		return err
	}
	arrives := func(what string, check func() error) {
		r.results.problem(within(ctx, statusLimit, what+", while others write to it", check))
	}
	if n.competingWriter == nil {
		n.competingWriter = r.nodeWriter(n.Name, key)
	}
	ofPod := r.podWriter(name, key)
	err = whileRepeating(ctx, func() error { return r.writeAll(ctx, ofPod, n.competingWriter) }, func() error {
		if err := r.overwriteNodeCondition(ctx, n); err != nil {
			return err
		}
		if _, err := n.Run(ctx, "touch", cue); err != nil {
			return err
		}
		arrives("pod "+name+" to turn unready", func() error {
			pod, err := r.pods().Get(ctx, name, metav1.GetOptions{})
			if err != nil {
				return err
			}
			n.see(pod)
			return labtest.Want(!labtest.IsReady(pod), "it is Ready")
		})
		if err := r.pods().Delete(ctx, name, metav1.DeleteOptions{}); err != nil {
			return err
		}
		arrives("pod "+name+" to go", r.areGone(ctx, name))
		arrives("the status of "+n.Name+" to be true again", func() error {
			object, err := r.cluster.Client.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
			if err != nil {
				return err
			}
			return labtest.Want(conditionMessage(object, v1.NodeMemoryPressure) != falseMessage, "it is as falsified")
		})
		return nil
	})
	return errors.Join(err, n.Delay(ctx, 0))
}

const falseMessage = "not the agent's words"

// overwriteNodeCondition changes a condition that is the agent's own, so that the agent has a status to write.
func (r *run) overwriteNodeCondition(ctx context.Context, n *node) error {
	patch := fmt.Appendf(nil, `{"status":{"conditions":[{"type":%q,"message":%q}]}}`, v1.NodeMemoryPressure, falseMessage)
	_, err := r.cluster.Client.CoreV1().Nodes().PatchStatus(ctx, n.Name, patch)
	return err
}
