package csi

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
)

// An attacher is a cluster in which the Node lists a volume from one moment, and its attachment is good from another.
type attacher struct {
	Objects
	listedAt, attachedAt time.Time
	// before is the VolumeAttachment until then, or nil.
	before *storagev1.VolumeAttachment
	reads  int
	// needlessAt, unless it is zero, is when a CSIDriver appears that needs no attachment.
	needlessAt time.Time
	inUse      []v1.UniqueVolumeName
}

func (a *attacher) SetVolumesInUse(names []v1.UniqueVolumeName) { a.inUse = names }

func (a *attacher) Await(ctx context.Context, test func(*v1.Node) bool) error {
	for {
		var node v1.Node
		var changed <-chan time.Time
		if name := (volumeID{"driver", "handle"}).uniqueName(); time.Now().Before(a.listedAt) {
			changed = time.After(time.Until(a.listedAt))
		} else {
			node.Status = v1.NodeStatus{VolumesInUse: []v1.UniqueVolumeName{name}, VolumesAttached: []v1.AttachedVolume{{Name: name}}}
		}
		if test(&node) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (a *attacher) CSIDriver(context.Context, string) (*storagev1.CSIDriverSpec, error) {
	if !a.needlessAt.IsZero() && time.Now().After(a.needlessAt) {
		return &storagev1.CSIDriverSpec{AttachRequired: new(false)}, nil
	}
	return nil, nil
}

func (a *attacher) VolumeAttachment(_ context.Context, name string) (*storagev1.VolumeAttachment, error) {
	if a.reads++; !time.Now().Before(a.attachedAt) {
		return &storagev1.VolumeAttachment{Status: storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: map[string]string{"lun": "7"}}}, nil
	} else if a.before == nil {
		return nil, apierrors.NewNotFound(storagev1.Resource("volumeattachments"), name)
	}
	return a.before, nil
}

func TestAPodWaitsForItsAttachmentAndSaysWhy(t *testing.T) {
	const never = time.Hour
	failing := &storagev1.VolumeAttachment{Status: storagev1.VolumeAttachmentStatus{AttachError: &storagev1.VolumeError{Message: "no free slot for hunter2"}}}
	leaving := &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{DeletionTimestamp: &metav1.Time{}}, Status: storagev1.VolumeAttachmentStatus{Attached: true}}
	for name, row := range map[string]struct {
		listed, attached, took time.Duration
		before                 *storagev1.VolumeAttachment
		want                   string
		reads, events          int
	}{
		"late":                 {32 * time.Second, 32 * time.Second, 32 * time.Second, nil, "lun:7", 4, 0},
		"failing, then good":   {12 * time.Second, 12 * time.Second, 12 * time.Second, failing, "lun:7", 3, 1},
		"failing":              {never, never, waitLimit, failing, "no free slot for [secret]", 5, 1},
		"on another node":      {never, never, waitLimit, nil, "another node may still have", 5, 0},
		"not yet in use":       {never, 0, waitLimit, nil, "does not yet list it", 5, 0},
		"still being detached": {0, 7 * time.Second, 10 * time.Second, leaving, "lun:7", 3, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			began, events := time.Now(), record.NewFakeRecorder(64)
			a := &attacher{listedAt: began.Add(row.listed), attachedAt: began.Add(row.attached), before: row.before}
			pv := &v1.PersistentVolume{}
			pv.Spec.MountOptions = []string{"password=hunter2"}
			pv.Spec.CSI = &v1.CSIPersistentVolumeSource{Driver: "driver", VolumeHandle: "handle"}
			p := &PublishedVolume{
				volumes: New(Options{RootDir: t.TempDir(), Objects: a, Node: a, Events: events, Metrics: prometheus.NewRegistry()}),
				request: Request{Pod: &v1.Pod{}, PV: pv},
			}
			got := fmt.Sprint(p.awaitAttachment(t.Context()))
			if took := time.Since(began); !strings.Contains(got, row.want) || took != row.took || a.reads != row.reads || len(events.Events) != row.events {
				t.Errorf("%s: got %s after %s, %d reads and %d events, want %+v", name, got, took, a.reads, len(events.Events), row)
			}
		})
	}
}

func TestAnAttachmentThatBecomesNeedlessIsGivenUpUnlessItIsMounted(t *testing.T) {
	for _, mounted := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			attached := time.Now().Add(2 * time.Second)
			a := &attacher{listedAt: attached, attachedAt: attached, needlessAt: attached.Add(-time.Second)}
			v := New(Options{RootDir: t.TempDir(), Objects: a, Node: a, Metrics: prometheus.NewRegistry()})
			r := Request{Pod: &v1.Pod{}, PV: &v1.PersistentVolume{}}
			r.PV.Spec.CSI = &v1.CSIPersistentVolumeSource{Driver: "driver", VolumeHandle: "handle"}
			v.tracker.startReporting(&v1.Node{})
			v.tracker.setPodMount(podMount{pod: "other"}, podMountState{volumeID: r.volumeID(), mayBePublished: mounted})
			if _, err := (&PublishedVolume{volumes: v, request: r}).awaitAttachment(t.Context()); err != nil || (len(a.inUse) > 0) != mounted {
				t.Errorf("mounted %t: volumesInUse is %q, and the error %v", mounted, a.inUse, err)
			}
		})
	}
}
