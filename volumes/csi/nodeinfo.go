package csi

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/writes"
)

const (
	nodeIDAnnotation = "csi.volume.kubernetes.io/nodeid"
	nodeInfoTimeout  = 30 * time.Second
)

// migratedPlugins is the CSINode annotation that tells the attach/detach controller which in-tree
// plugins this node migrates to CSI.
const migratedPlugins = "kubernetes.io/aws-ebs,kubernetes.io/azure-disk,kubernetes.io/azure-file,kubernetes.io/cinder," +
	"kubernetes.io/gce-pd,kubernetes.io/portworx-volume,kubernetes.io/vsphere-volume"

type Nodes interface {
	Get(ctx context.Context, name string, options metav1.GetOptions) (*v1.Node, error)
	Patch(ctx context.Context, name string, kind types.PatchType, data []byte, options metav1.PatchOptions, subresources ...string) (*v1.Node, error)
}

type CSINodes interface {
	Get(ctx context.Context, name string, options metav1.GetOptions) (*storagev1.CSINode, error)
	Create(ctx context.Context, node *storagev1.CSINode, options metav1.CreateOptions) (*storagev1.CSINode, error)
	Patch(ctx context.Context, name string, kind types.PatchType, data []byte, options metav1.PatchOptions, subresources ...string) (*storagev1.CSINode, error)
	Delete(ctx context.Context, name string, options metav1.DeleteOptions) error
}

// watchNodeUID triggers syncNodeInfo each time the Node is created, because the old Node's CSINode
// and labels are deleted with it.
func (v *Volumes) watchNodeUID(ctx context.Context) {
	for known := types.UID(""); ; {
		var node *v1.Node
		if v.options.Node.Await(ctx, func(stored *v1.Node) bool { node = stored; return stored.UID != known }) != nil {
			return
		}
		if known == "" {
			v.tracker.startReporting(node)
		}
		known = node.UID
		v.nodeInfoStale.Send()
	}
}

// syncNodeInfo writes the registered drivers to the Node and the CSINode. It leaves alone the
// entries of drivers that have not registered since the agent started.
func (v *Volumes) syncNodeInfo(ctx context.Context) (err error) {
	defer func() { writes.Report(ctx, writes.Write{Target: writes.API, Kind: "CSINode"}, err) }()
	ctx, cancel := context.WithTimeout(ctx, nodeInfoTimeout)
	defer cancel()
	unlock, err := v.locks.Lock(ctx, "the CSINode")
	if err != nil {
		return err
	}
	defer unlock()
	drivers, _ := v.newestDrivers()
	node, err := v.options.Nodes.Get(ctx, v.options.NodeName, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("read the Node: %w", err)
	}
	patch, err := nodePatch(node, drivers)
	if err == nil && patch != nil {
		_, err = v.options.Nodes.Patch(ctx, node.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	}
	if err != nil {
		return fmt.Errorf("put the drivers' IDs and topology on the Node: %w", err)
	}
	if err := v.writeCSINode(ctx, node, drivers); err != nil {
		return fmt.Errorf("write CSINode %s: %w", node.Name, err)
	}
	return nil
}

// nodePatch returns nil if the Node needs no change. Topology labels stay when their driver goes,
// because the node affinity of volumes refers to them.
func nodePatch(node *v1.Node, drivers map[string]*driver) ([]byte, error) {
	var before map[string]string
	_ = json.Unmarshal([]byte(node.Annotations[nodeIDAnnotation]), &before) // an invalid annotation is replaced
	ids, labels := map[string]string{}, map[string]string{}
	maps.Copy(ids, before)
	for name, d := range drivers {
		if d == nil {
			delete(ids, name)
			continue
		}
		ids[name] = d.info.GetNodeId()
		for key, value := range d.info.GetAccessibleTopology().GetSegments() {
			if _, ok := node.Labels[key]; !ok {
				labels[key] = value
			}
		}
	}
	if len(labels) == 0 && maps.Equal(ids, before) {
		return nil, nil
	}
	annotations := map[string]*string{nodeIDAnnotation: nil}
	if len(ids) > 0 {
		text, _ := json.Marshal(ids) // a map of strings cannot fail
		annotations[nodeIDAnnotation] = new(string(text))
	}
	metadata := map[string]any{"annotations": annotations}
	if len(labels) > 0 {
		metadata["labels"] = labels
	}
	return json.Marshal(map[string]any{"metadata": metadata})
}

func (v *Volumes) writeCSINode(ctx context.Context, node *v1.Node, drivers map[string]*driver) error {
	client := v.options.CSINodes
	stored, err := client.Get(ctx, node.Name, metav1.GetOptions{})
	exists := err == nil
	if exists && !slices.ContainsFunc(stored.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.UID == node.UID }) {
		// It belongs to an earlier Node of this name, so the garbage collector may delete it at any moment.
		exists, err = false, client.Delete(ctx, node.Name, *metav1.NewPreconditionDeleteOptions(string(stored.UID)))
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	if !exists {
		meta := metav1.ObjectMeta{Name: node.Name, OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}}
		_, err = client.Create(ctx, nextCSINode(&storagev1.CSINode{ObjectMeta: meta}, drivers, false), metav1.CreateOptions{})
		return err
	}
	// A driver's entry is immutable, so one that differs is removed by one write and added by the next. Meanwhile
	// nothing can be attached and the scheduler sees no limit, so a limit is changed in place where that is allowed.
	for mutableLimits := v.options.Gates.On("MutableCSINodeAllocatableCount"); ; {
		next := nextCSINode(stored, drivers, mutableLimits)
		if equality.Semantic.DeepEqual(stored, next) {
			return nil
		}
		removes := len(next.Spec.Drivers) < len(stored.Spec.Drivers)
		// Only this node writes these fields, so the patch has no resourceVersion and cannot conflict.
		patch, err := json.Marshal(map[string]any{
			"metadata": map[string]any{"uid": stored.UID, "annotations": map[string]string{v1.MigratedPluginsAnnotationKey: migratedPlugins}},
			"spec":     next.Spec,
		})
		if err != nil {
			return err
		}
		switch patched, err := client.Patch(ctx, node.Name, types.MergePatchType, patch, metav1.PatchOptions{}); {
		case mutableLimits && apierrors.IsInvalid(err): // the API server has the feature turned off
			mutableLimits = false
		case err != nil || !removes:
			return err
		default:
			stored = patched
		}
	}
}

// nextCSINode removes the entries that are wrong or, if there are none, adds those that are missing. With mutableLimits, it
// corrects an entry's limit in place.
func nextCSINode(stored *storagev1.CSINode, drivers map[string]*driver, mutableLimits bool) *storagev1.CSINode {
	next := stored.DeepCopy()
	metav1.SetMetaDataAnnotation(&next.ObjectMeta, v1.MigratedPluginsAnnotationKey, migratedPlugins)
	wanted := map[string]storagev1.CSINodeDriver{} // a limit may change at any time, so it is read once
	for name, d := range drivers {
		if d != nil {
			wanted[name] = csiNodeDriver(d)
		}
	}
	for i, entry := range next.Spec.Drivers {
		if want, registered := wanted[entry.Name]; registered && mutableLimits {
			next.Spec.Drivers[i].Allocatable = want.Allocatable
		}
	}
	next.Spec.Drivers = slices.DeleteFunc(next.Spec.Drivers, func(entry storagev1.CSINodeDriver) bool {
		_, known := drivers[entry.Name]
		entry.TopologyKeys = slices.Sorted(slices.Values(entry.TopologyKeys))
		return known && !equality.Semantic.DeepEqual(entry, wanted[entry.Name])
	})
	if len(next.Spec.Drivers) < len(stored.Spec.Drivers) {
		return next
	}
	for _, name := range slices.Sorted(maps.Keys(wanted)) {
		if !slices.ContainsFunc(next.Spec.Drivers, func(entry storagev1.CSINodeDriver) bool { return entry.Name == name }) {
			next.Spec.Drivers = append(next.Spec.Drivers, wanted[name])
		}
	}
	return next
}

func csiNodeDriver(d *driver) storagev1.CSINodeDriver {
	entry := storagev1.CSINodeDriver{
		Name: d.name, NodeID: d.info.GetNodeId(), TopologyKeys: slices.Sorted(maps.Keys(d.info.GetAccessibleTopology().GetSegments())),
	}
	if limit := d.limit.Load().volumes; limit > 0 {
		entry.Allocatable = &storagev1.VolumeNodeResources{Count: new(int32(min(limit, math.MaxInt32)))}
	}
	return entry
}
