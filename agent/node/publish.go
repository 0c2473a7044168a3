package node

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/wake"
)

// A publisher remembers its last write.
type publisher struct {
	*Node
	// sent is what was written, and stored what the server made of it.
	sent, stored *v1.Node
	// outdated is what the watch showed at the time of that write.
	outdated *v1.Node
	// due is when to write even if nothing has changed.
	due time.Time
}

// publishStatus registers the Node, then writes its status whenever that differs
// from the facts, whichever of the two has moved.
func (n *Node) publishStatus(ctx context.Context) {
	if !n.runtimeTried.wait(ctx) || !n.register(ctx) || !n.synced.wait(ctx) {
		return
	}
	p := publisher{Node: n}
	for retry := time.Duration(0); ; {
		err := p.sync(ctx, retry > 0)
		if apierrors.IsConflict(err) {
			err = p.sync(ctx, true)
		}
		if err != nil || retry > 0 {
			n.api.reportWrite(ctx, "Node status", err)
		}
		delay, early := time.Until(p.due), n.publish
		if err == nil {
			retry = 0
		} else {
			retry = longer(retry, maxRetryDelay)
			delay, early = retry, nil
		}
		if !wake.Sleep(ctx, delay, early) {
			return
		}
	}
}

// sync writes the Node if it needs it. After a failure or a conflict, reread distrusts
// the watch, and writes in a way that no other writer can make fail.
func (p *publisher) sync(ctx context.Context, reread bool) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	watched := p.existing()
	if watched == nil {
		p.due = time.Now().Add(p.cfg.NodeStatusReportFrequency.Duration)
		return nil
	}
	before := watched
	if reread {
		var err error
		if before, err = p.api.nodes.Get(ctx, watched.Name, metav1.GetOptions{}); err != nil {
			return err
		}
	} else if watched == p.outdated {
		before = p.stored
	}

	p.noteStored(func() { p.writing = true })
	defer p.noteStored(func() { p.writing, p.written = false, p.stored })
	now := time.Now()
	after := p.describe(before, p.known(), now)
	if p.stored == nil || p.stored.UID != before.UID {
		p.reconcile(after)
	}
	// A server may drop a field whose feature is off. Sending it again would never end.
	repeat := p.sent != nil && p.stored.ResourceVersion == before.ResourceVersion && same(after, p.sent)
	if (repeat || same(before, after)) && now.Before(p.due) {
		return nil
	}
	stampHeartbeat(after, now)
	kind, patchOf := types.MergePatchType, versionedPatch
	if reread {
		kind, patchOf = types.StrategicMergePatchType, unversionedPatch
	}
	patch, err := patchOf(before, after)
	if err != nil {
		return err
	}
	stored, err := p.api.nodes.Patch(ctx, before.Name, kind, patch, metav1.PatchOptions{}, "status")
	if err != nil {
		return err
	}
	p.api.reached(nil)
	p.announce(before, after)
	stored.ManagedFields = nil
	p.sent, p.stored, p.outdated = after, stored, watched
	if reread {
		// Someone may have written in between, so the reply is judged afresh.
		p.sent = nil
		p.publish.Send()
	}
	// The jitter spreads out nodes that started together.
	p.due = now.Add(wait.Jitter(p.cfg.NodeStatusReportFrequency.Duration*9/10, 0.1))
	return nil
}

// same compares the parts of a Node that the node writes.
func same(a, b *v1.Node) bool {
	return maps.Equal(a.Labels, b.Labels) && maps.Equal(a.Annotations, b.Annotations) && equality.Semantic.DeepEqual(a.Status, b.Status)
}

// announce records an event for each transition that a write has made.
func (n *Node) announce(before, after *v1.Node) {
	if was, is := before.Status.NodeInfo.BootID, after.Status.NodeInfo.BootID; was != "" && was != is {
		n.event(v1.EventTypeWarning, "Rebooted", fmt.Sprintf("Node %s has been rebooted, boot id: %s", after.Name, is))
	}
	for _, own := range ownConditions() {
		was, is := findCondition(before, own.kind), findCondition(after, own.kind)
		holds := is.Status == v1.ConditionTrue
		// A new node has not become unready: it has yet to be Ready.
		newborn := own.kind == v1.NodeReady && was.Status == "" && !holds
		if _, words := own.say(holds); was.Status != is.Status && !newborn {
			n.statusEvent(words.event)
		}
		if was.Message != is.Message && (own.kind == v1.NodeReady || holds || was.Status == v1.ConditionTrue) {
			slog.Info("A condition of the Node changed", "type", is.Type, "status", is.Status, "message", is.Message)
		}
	}
}

func (n *Node) statusEvent(reason string) {
	n.event(v1.EventTypeNormal, reason, fmt.Sprintf("Node %s status is now: %s", n.cfg.NodeName, reason))
}
