package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/test/bench/apipods"
	"keelson/test/harness/lab"
)

const (
	// The lab itself removes a tree with a descriptor for each level, so this is within the usual limit on those.
	depth = 10_000
	// Half of the files are further names of others.
	files, perFolder = 300_000, 100_000
	group            = 2000
)

// volumeDir is the trial's local volume. It shares a mount with the agent's folder, so that a tree can be moved there.
func (t *trial) volumeDir() string { return "/var/lib/bench/" + t.name }

func (t *trial) openTree() (int, error) {
	tree := t.node.Path(t.volumeDir() + "/tree")
	if err := os.MkdirAll(tree, 0o755); err != nil {
		return 0, err
	}
	return unix.Open(tree, unix.O_DIRECTORY, 0)
}

// makeDeepTree nests folders whose names are as long as can be.
func (t *trial) makeDeepTree(context.Context) error {
	name := strings.Repeat("d", 255)
	dir, err := t.openTree()
	for i := 0; i < depth && err == nil; i++ {
		parent := dir
		if err = unix.Mkdirat(parent, name, 0o755); err == nil {
			dir, err = unix.Openat(parent, name, unix.O_DIRECTORY, 0)
		}
		err = errors.Join(err, unix.Close(parent))
	}
	t.inodes = depth
	if err != nil {
		return err
	}
	return unix.Close(dir)
}

func (t *trial) makeManyFiles(context.Context) error {
	dir, err := t.openTree()
	if err != nil {
		return err
	}
	for i := 0; i < files && err == nil; i += 2 {
		if i%perFolder == 0 {
			err = unix.Mkdirat(dir, fmt.Sprint(i/perFolder), 0o755)
		}
		name := fmt.Sprintf("%d/%064d", i/perFolder, i)
		err = errors.Join(err, unix.Mknodat(dir, name, unix.S_IFREG|0o644, 0), unix.Linkat(dir, name, dir, name+"-link", 0))
	}
	t.inodes = files / 2
	return errors.Join(err, unix.Close(dir))
}

// ownMeasureAndDelete has the tree given to a pod's fsGroup on a local volume. It then moves
// it into the pod's emptyDir, waits for the agent to report it, and deletes the pod.
func (t *trial) ownMeasureAndDelete(ctx context.Context) error {
	if err := t.claimVolume(ctx); err != nil {
		return err
	}
	pod := t.pod(v1.Container{Name: "app", Image: lab.Pause})
	pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(group))}
	mount(pod, "claimed", v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: t.name}})
	mount(pod, "scratch", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	var scratch string
	err := t.during(ctx, pod, func(ctx context.Context) error {
		scratch = fmt.Sprintf("/var/lib/kubelet/pods/%s/volumes/kubernetes.io~empty-dir/scratch", t.api.Latest(pod).UID)
		var tree unix.Stat_t
		var unowned error
		if err := unix.Stat(t.node.Path(t.volumeDir()+"/tree"), &tree); err != nil || tree.Gid != group {
			unowned = errors.Join(err, errors.New("the tree was not given to fsGroup"))
		}
		if err := os.Rename(t.node.Path(t.volumeDir()+"/tree"), t.node.Path(scratch+"/tree")); err != nil {
			return err
		}
		// Stock cannot count what lies below 4,096 bytes of path, and would only run into the timeout.
		counting, cancel := context.WithTimeout(ctx, t.waitTimeout/2)
		defer cancel()
		return errors.Join(unowned, t.poll(counting, "the files to be counted", func(ctx context.Context) bool { return t.counted(ctx) >= t.inodes }))
	})
	return errors.Join(err, t.poll(ctx, "the files to be deleted", func(context.Context) bool {
		_, err := os.Lstat(t.node.Path(scratch + "/tree"))
		return errors.Is(err, os.ErrNotExist)
	}))
}

func (t *trial) claimVolume(ctx context.Context) error {
	core, size := t.api.Cluster.Client.CoreV1(), v1.ResourceList{v1.ResourceStorage: resource.MustParse("1Gi")}
	meta, modes := metav1.ObjectMeta{Name: t.name}, []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce}
	if _, err := core.PersistentVolumes().Create(ctx, &v1.PersistentVolume{ObjectMeta: meta, Spec: v1.PersistentVolumeSpec{
		Capacity: size, AccessModes: modes, PersistentVolumeSource: v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: t.volumeDir()}},
		NodeAffinity: &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
			MatchExpressions: []v1.NodeSelectorRequirement{{Key: v1.LabelHostname, Operator: v1.NodeSelectorOpIn, Values: []string{t.node.Name}}},
		}}}},
	}}, metav1.CreateOptions{}); err != nil {
		return err
	}
	claims := core.PersistentVolumeClaims(apipods.Namespace)
	if _, err := claims.Create(ctx, &v1.PersistentVolumeClaim{ObjectMeta: meta, Spec: v1.PersistentVolumeClaimSpec{
		VolumeName: t.name, AccessModes: modes, Resources: v1.VolumeResourceRequirements{Requests: size},
	}}, metav1.CreateOptions{}); err != nil {
		return err
	}
	return t.poll(ctx, "the claim to be bound", func(ctx context.Context) bool {
		claim, err := claims.Get(ctx, t.name, metav1.GetOptions{})
		return err == nil && claim.Status.Phase == v1.ClaimBound
	})
}

func (t *trial) summary(ctx context.Context) (summary statsapi.Summary, err error) {
	text, err := t.api.Cluster.Client.CoreV1().RESTClient().Get().AbsPath("/api/v1/nodes", t.node.Name, "proxy/stats/summary").DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(text, &summary)
	}
	return summary, err
}

// counted returns the inodes that the agent reports for the emptyDir.
func (t *trial) counted(ctx context.Context) uint64 {
	summary, _ := t.summary(ctx) // Without one, nothing is reported.
	for _, pod := range summary.Pods {
		for _, volume := range pod.VolumeStats {
			if pod.PodRef.Name == t.name && volume.Name == "scratch" && volume.InodesUsed != nil {
				return *volume.InodesUsed
			}
		}
	}
	return 0
}
