package actions

import (
	"context"
	"errors"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/volumes"
	"keelson/volumes/csi"
)

func TestOnlyAPodThatHasNotBegunIsRejectedForTheAttachLimit(t *testing.T) {
	for _, row := range []struct {
		cause   error
		runtime cri.Pod
		want    string
	}{
		{csi.ErrAttachLimit, cri.Pod{}, "VolumeAttachmentLimitExceeded"},
		{csi.ErrAttachLimit, cri.Pod{Sandboxes: []*cri.Sandbox{{Ready: true, IPs: []string{"10.0.0.2"}}}}, ""},
		{errors.New("still waiting"), cri.Pod{}, ""},
	} {
		var got string
		mount := &Mount{
			SyncVolumes: func(context.Context, *v1.Pod) (time.Time, error) {
				return time.Time{}, errors.Join(&volumes.Error{Volume: "data", Err: row.cause})
			},
			Events: Events{record.NewFakeRecorder(1)},
			Reject: func(_ types.UID, reason, _ string) { got = reason },
		}
		if _, err := mount.Run(t.Context(), Request{Pod: &v1.Pod{}, State: &plan.State{Pod: &v1.Pod{}, Runtime: row.runtime}}); err == nil || got != row.want {
			t.Errorf("%v with %d sandboxes: rejected for %q with the error %v, want %q", row.cause, len(row.runtime.Sandboxes), got, err, row.want)
		}
	}
}
