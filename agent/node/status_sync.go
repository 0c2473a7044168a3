package node

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

// A statusSyncer patches the Node's status, and remembers its last patch.
type statusSyncer struct {
	*Node
	// sent is the Node as last sent, and stored is the API server's response.
	sent, stored *v1.Node
	// outdated is the watched Node at the time of that patch. While the watch still has it, stored is newer.
	outdated *v1.Node
	// due is when to report the status even if nothing has changed.
	due time.Time
}

// runStatus registers the Node, and then patches its status whenever that differs from the local state, whichever of
// the two has changed.
func (n *Node) runStatus(ctx context.Context) {
	if !n.runtimePolled.Wait(ctx) || !n.register(ctx) || !n.synced.Wait(ctx) {
		return
	}
	n.ensureRelease(ctx)
	s := statusSyncer{Node: n}
	initial := wake.Backoff(initialRetryDelay, maxRetryDelay)
	for backoff, retrying := initial, false; ; {
		err := s.sync(ctx, retrying)
		if apierrors.IsConflict(err) {
			err = s.sync(ctx, true)
		}
		if err != nil || retrying {
			n.api.reportWrite(ctx, "Node status", err)
		}
		delay, early := time.Until(s.due), n.wakeStatus
		if retrying = err != nil; retrying {
			delay, early = backoff.Step(), nil
		} else {
			backoff = initial
		}
		if !wake.Sleep(ctx, delay, early) {
			return
		}
	}
}

// sync patches the status if it differs or a periodic report is due. With reread, which is set after a failure or a
// conflict, it gets the Node instead of trusting the watch, and sends a patch that cannot conflict.
func (s *statusSyncer) sync(ctx context.Context, reread bool) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	watched := s.watchedNode()
	if watched == nil {
		s.due = time.Now().Add(s.cfg.NodeStatusReportFrequency.Duration)
		return nil
	}
	before := watched
	if reread {
		var err error
		if before, err = s.api.nodes.Get(ctx, watched.Name, metav1.GetOptions{}); err != nil {
			return err
		}
	} else if watched == s.outdated {
		before = s.stored
	}

	s.updateStored(func() { s.writing = true })
	defer s.updateStored(func() { s.writing, s.written = false, s.stored })
	now := time.Now()
	after := s.desiredNode(before, s.snapshot(), now)
	if s.stored == nil || s.stored.UID != before.UID {
		s.reconcile(after)
	}
	// The API server drops fields whose feature gate is off. Resending them would loop forever.
	repeat := s.sent != nil && s.stored.ResourceVersion == before.ResourceVersion && equalOwnFields(after, s.sent)
	if (repeat || equalOwnFields(before, after)) && now.Before(s.due) {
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
	stored, err := s.api.nodes.Patch(ctx, before.Name, kind, patch, metav1.PatchOptions{}, "status")
	if err != nil {
		return err
	}
	s.api.trackReachability(nil)
	s.startup.statusWritten(stored)
	s.recordTransitions(before, after)
	stored.ManagedFields = nil
	s.sent, s.stored, s.outdated = after, stored, watched
	if reread {
		// The unversioned patch may have merged with another write, so compare against the response again.
		s.sent = nil
		s.wakeStatus.Send()
	}
	// The jitter spreads out nodes that started together.
	s.due = now.Add(wait.Jitter(s.cfg.NodeStatusReportFrequency.Duration*9/10, 0.1))
	return nil
}

// equalOwnFields compares the parts of a Node that the kubelet writes.
func equalOwnFields(a, b *v1.Node) bool {
	return maps.Equal(a.Labels, b.Labels) && maps.Equal(a.Annotations, b.Annotations) && equality.Semantic.DeepEqual(a.Status, b.Status)
}

// recordTransitions records an event for a reboot, for a change of version, and for each condition whose status has changed.
func (n *Node) recordTransitions(before, after *v1.Node) {
	if was, is := before.Status.NodeInfo.BootID, after.Status.NodeInfo.BootID; was != "" && was != is {
		n.Event(v1.EventTypeWarning, "Rebooted", fmt.Sprintf("Node %s has been rebooted, boot id: %s", after.Name, is))
	}
	n.recordReleaseChange(before, after)
	for _, own := range ownConditions() {
		was, is := Condition(before, own.kind), Condition(after, own.kind)
		isTrue := is.Status == v1.ConditionTrue
		// A new node that has never been Ready gets no NodeNotReady event.
		neverReady := own.kind == v1.NodeReady && was.Status == "" && !isTrue
		if _, text := own.statusAndText(isTrue); was.Status != is.Status && !neverReady {
			n.statusEvent(text.event)
		}
		if was.Message != is.Message && (own.kind == v1.NodeReady || isTrue || was.Status == v1.ConditionTrue) {
			slog.Info("A condition of the Node changed", "type", is.Type, "status", is.Status, "message", is.Message)
		}
	}
}

func (n *Node) statusEvent(reason string) {
	n.Event(v1.EventTypeNormal, reason, fmt.Sprintf("Node %s status is now: %s", n.cfg.NodeName, reason))
}

// versionedPatch returns a merge patch that applies only if the Node still has the resource version of before. A merge
// patch replaces whole lists, so without that check it could undo a condition that another writer has just set.
func versionedPatch(before, after *v1.Node) ([]byte, error) {
	unversioned := *before
	unversioned.ResourceVersion = ""
	from, err := json.Marshal(&unversioned)
	if err != nil {
		return nil, err
	}
	to, err := json.Marshal(after)
	if err != nil {
		return nil, err
	}
	return jsonpatch.CreateMergePatch(from, to)
}

// unversionedPatch returns a strategic merge patch, which merges conditions by type. It would merge addresses by type
// too, but two addresses may have the same type, so the patch replaces that list.
func unversionedPatch(before, after *v1.Node) ([]byte, error) {
	base := *before
	base.Status.Addresses = after.Status.Addresses
	patch, err := kube.StrategicPatch(&base, after)
	if err != nil || slices.Equal(before.Status.Addresses, after.Status.Addresses) {
		return patch, err
	}
	addresses := []any{map[string]string{"$patch": "replace"}}
	for _, address := range after.Status.Addresses {
		addresses = append(addresses, address)
	}
	replacement, err := json.Marshal(map[string]any{"status": map[string]any{"addresses": addresses}})
	if err != nil {
		return nil, err
	}
	return jsonpatch.MergeMergePatches(patch, replacement)
}
