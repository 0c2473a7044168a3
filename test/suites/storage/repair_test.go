package storage

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/labtest"
)

func TestAVolumeThatWasUnmountedOnTheNodeIsPutBackWithItsRecord(t *testing.T) {
	f := parallel(t)
	volumes, pods := f.mount(node1, files("files"))
	dir := fmt.Sprintf("/var/lib/kubelet/pods/%s/volumes/kubernetes.io~csi/%s", pods[0].UID, volumes[0].ID())
	f.On(node1, fmt.Sprintf("umount %[1]s/mount && rm %[1]s/vol_data.json", dir))
	f.Eventually("the mount and its record to be back", func() error {
		_, err := node1.Run(f.Ctx, "ls", dir+"/mount/seed", dir+"/vol_data.json")
		return err
	})
	f.AssertUndisturbed(pods[0])
	f.release(volumes...)
}

func TestAClaimIsExpandedWhileAControllerKeepsAnnotatingIt(t *testing.T) {
	f := serial(t)
	volumes, pods := f.mount(node2, device("busy"))
	f.Delay(node2, 200*time.Millisecond)
	ctx, stop := context.WithCancel(f.Ctx)
	var editing sync.WaitGroup
	f.Cleanup(func() { stop(); editing.Wait() })
	editing.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			patch := fmt.Appendf(nil, `{"metadata": {"annotations": {"seen": "%d"}}}`, i)
			if _, err := f.Client.CoreV1().PersistentVolumeClaims(f.NS).Patch(ctx, "busy", types.MergePatchType, patch, metav1.PatchOptions{}); err != nil && ctx.Err() == nil {
				t.Errorf("annotate the claim: %v", err)
			}
			time.Sleep(labtest.Poll / 5)
		}
	})
	f.expand(volumes[0])
	f.awaitExpanded(volumes[0], pods[0])
	stop()
	f.release(volumes...)
}
