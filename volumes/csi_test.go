package volumes

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/safepath"
)

func TestPodsShareOneGlobalMountInStocksLayout(t *testing.T) {
	c := newCluster(newFixture(t))
	write(t, c.data+"/rows", "kept")
	path := c.start(claimPod("a", 2000))
	wantAccess(t, c.start(claimPod("b", 2000))+"/rows", "-rw-rw---- 0:2000")
	if want := c.root + "/pods/a/volumes/kubernetes.io~csi/pv/mount"; path != want {
		t.Errorf("it is published at %s, want %s", path, want)
	}
	wantText(t, c.root+"/pods/a/volumes/kubernetes.io~csi/pv/vol_data.json", fmt.Sprintf(
		`{"attachmentID":"csi-%x","driverName":"disk.example.com","nodeName":"node","specVolID":"pv","volumeHandle":"handle","volumeLifecycleMode":"Persistent"}`+"\n",
		sha256.Sum256([]byte("handledisk.example.comnode"))))
	wantText(t, fmt.Sprintf("%s/plugins/kubernetes.io/csi/disk.example.com/%x/globalmount/rows", c.root, sha256.Sum256([]byte("handle"))), "kept")
	if stats, err := c.Usage("a")[0].Measure(t.Context()); err != nil || *stats.UsedBytes != 40 {
		t.Errorf("measured %v, %v", stats, err)
	}
	must(t, c.RemovePodDir("a"))
	c.wantCalls("Stage", "Publish", "Publish", "Unpublish")
	c.wantClean("b")
	c.wantCalls("Unpublish", "Unstage")
	wantText(t, c.data+"/rows", "kept")
}

func TestOnlyACallThatMayHaveWorkedIsUndone(t *testing.T) {
	for _, row := range []struct {
		method string
		code   codes.Code
		want   []string
	}{
		{"Stage", codes.InvalidArgument, []string{"Stage"}},
		{"Stage", codes.DeadlineExceeded, []string{"Stage", "Unstage"}},
		{"Publish", codes.Internal, []string{"Stage", "Publish", "Unstage"}},
		{"Publish", codes.Aborted, []string{"Stage", "Publish", "Unpublish", "Unstage"}},
	} {
		c := newCluster(newFixture(t))
		c.edit(func() { c.failures[row.method] = status.Error(row.code, "no luck") })
		c.wantFailure(claimPod("a", 0), "no luck")
		c.wantClean("a")
		c.wantCalls(row.want...)
	}
}

// An answer that never arrives leaves the disk as a killed agent would.
func TestAnAgentThatDiesAroundAnyCallLeavesNothingBehind(t *testing.T) {
	for _, method := range []string{"Stage", "Publish", "Unpublish", "Unstage"} {
		for variant := range 8 {
			after, block, comesBack := variant&1 != 0, variant&2 != 0, variant&4 != 0
			t.Run(fmt.Sprintf("%s after=%t block=%t back=%t", method, after, block, comesBack), func(t *testing.T) {
				c, pod, rows := newCluster(newFixture(t)), claimPod("a", 0), "/rows"
				write(t, c.data+rows, "kept")
				if block {
					c.pv.Spec.VolumeMode, rows = new(v1.PersistentVolumeBlock), ""
					pod.Spec.Containers[0] = v1.Container{Name: "app", VolumeDevices: []v1.VolumeDevice{{Name: "data", DevicePath: "/dev/data"}}}
				}
				c.edit(func() {
					map[bool]map[string]error{false: c.failures, true: c.lost}[after][method] = status.Error(codes.Unavailable, "cut off")
				})
				if _, err := c.tryStart(pod); err == nil {
					_ = c.RemovePodDir("a") // it fails or not, by the method
				}
				c.boot()
				c.edit(func() { clear(c.failures); clear(c.lost) })
				c.register()
				if comesBack {
					wantText(t, c.start(pod)+rows, "kept")
				}
				close(c.settled)
				c.wantClean("a")
				wantText(t, c.data+"/rows", "kept")
			})
		}
	}
}

func TestAFailedUnstageBlocksNoPodAndTheVolumeIsStagedAgain(t *testing.T) {
	c := newCluster(newFixture(t))
	c.start(claimPod("a", 0))
	c.edit(func() { c.lost["Unstage"] = status.Error(codes.DeadlineExceeded, "slow") })
	must(t, c.RemovePodDir("a"))
	c.edit(func() { clear(c.lost) })
	c.start(claimPod("b", 0))
	c.wantClean("b")
	c.wantCalls("Stage", "Publish", "Unpublish", "Unstage", "Stage", "Publish", "Unpublish", "Unstage")
}

// resync edits the pod, and waits for the resync that follows.
func (c *cluster) resync(pod *v1.Pod) *v1.Pod {
	pod = pod.DeepCopy()
	pod.Annotations = map[string]string{"edits": pod.Annotations["edits"] + "x"}
	c.start(pod)
	_, ready := c.find(pod.UID, "data")
	must(c.t, ready.resync.wait(c.t.Context()))
	return pod
}

func TestARunningPodsVolumeIsReconstructedBeforeItsDriverRegisters(t *testing.T) {
	c, pod := newCluster(newFixture(t)), claimPod("a", 0)
	write(t, c.start(pod)+"/rows", "kept")
	c.wantCalls("Stage", "Publish")
	pod.Status.ContainerStatuses = []v1.ContainerStatus{{State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}}
	c.boot()
	close(c.settled)
	wantText(t, c.start(pod)+"/rows", "kept")
	pod = c.resync(pod)
	c.wantCalls()
	c.register()
	c.resync(c.resync(pod))
	c.wantCalls("Stage", "Publish")
	c.wantClean("a")
}

func TestReadWriteOncePodAdmitsOnePodAtATime(t *testing.T) {
	c := newCluster(newFixture(t))
	c.pv.Spec.AccessModes = []v1.PersistentVolumeAccessMode{v1.ReadWriteOncePod}
	c.start(claimPod("a", 0))
	c.wantFailure(claimPod("b", 0), "already in use by another pod")
	must(t, c.RemovePodDir("a"))
	c.start(claimPod("b", 0))
	c.wantClean("b")
}

func TestAnInlineVolumeGetsWhatItsDriverAsksForAndKeepsItsSecrets(t *testing.T) {
	c := newCluster(newFixture(t))
	pod := podWith("a", v1.VolumeSource{CSI: &v1.CSIVolumeSource{
		Driver: driverName, NodePublishSecretRef: &v1.LocalObjectReference{Name: "login"},
		VolumeAttributes: map[string]string{"csi.storage.k8s.io/pod.name": "other"},
	}})
	c.wantFailure(pod, `volume mode "Ephemeral" not supported`)
	c.config["key"], c.token = "hunter2", "first-token"
	c.edit(func() {
		c.settings = storagev1.CSIDriverSpec{
			VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecycleEphemeral},
			PodInfoOnMount:       new(true), RequiresRepublish: new(true), TokenRequests: []storagev1.TokenRequest{{Audience: "vault"}},
		}
	})
	c.edit(func() { c.failures["Publish"] = status.Error(codes.Internal, "login hunter2 first-token failed") })
	c.wantFailure(pod, "login [secret] [secret] failed")
	c.edit(func() { clear(c.failures) })
	c.start(pod)
	c.token = "second-token"
	c.resync(pod)
	c.wantCalls("Publish", "Publish", "Publish")
	got := c.published.GetVolumeContext()
	if got["csi.storage.k8s.io/pod.name"] != "a" || got["csi.storage.k8s.io/ephemeral"] != "true" || c.published.GetSecrets()["key"] != "hunter2" ||
		got["csi.storage.k8s.io/serviceAccount.tokens"] != `{"vault":{"token":"second-token","expirationTimestamp":"1970-01-01T00:00:00Z"}}` {
		t.Errorf("the driver got %v", c.published)
	}
	c.wantClean("a")
}

func TestTokensGoInTheSecretsOfADriverThatAsksForThat(t *testing.T) {
	for _, login := range []*v1.SecretReference{nil, {Name: "login"}} {
		c := newCluster(newFixture(t))
		c.pv.Spec.CSI.NodePublishSecretRef, c.token = login, "the-token"
		c.edit(func() {
			c.settings.TokenRequests, c.settings.ServiceAccountTokenInSecrets = []storagev1.TokenRequest{{Audience: "vault"}}, new(true)
			c.failures["Publish"] = status.Error(codes.Internal, "the-token has expired")
		})
		c.wantFailure(claimPod("a", 0), "[secret] has expired")
		c.edit(func() { clear(c.failures) })
		c.start(claimPod("a", 0))
		secrets := c.published.GetSecrets()
		if !strings.Contains(secrets["csi.storage.k8s.io/serviceAccount.tokens"], `"the-token"`) || (secrets["key"] == "one") != (login != nil) ||
			len(c.published.GetVolumeContext()) > 0 {
			t.Errorf("the driver got %v", c.published)
		}
		c.wantClean("a")
	}
}

func TestAPasswordAmongMountOptionsStaysOutOfADriversErrors(t *testing.T) {
	for _, method := range []string{"Stage", "Publish"} {
		c := newCluster(newFixture(t))
		c.pv.Spec.MountOptions = []string{"vers=3.1.1", "password=hunter2"}
		c.edit(func() {
			c.failures[method] = status.Error(codes.Internal, "mount -o vers=3.1.1,password=hunter2 failed")
		})
		c.wantFailure(claimPod("a", 0), "vers=3.1.1,password=[secret] failed")
		c.wantClean("a")
	}
}

func TestExpansionIsCarriedOutAndRecordedOnTheClaim(t *testing.T) {
	c, pod := newCluster(newFixture(t)), claimPod("a", 0)
	ask := func(size string) {
		c.claim.Spec.Resources.Requests = v1.ResourceList{v1.ResourceStorage: resource.MustParse(size)}
		c.claim.Status.AllocatedResources = c.claim.Spec.Resources.Requests.DeepCopy()
		c.claim.Status.AllocatedResourceStatuses = map[v1.ResourceName]v1.ClaimResourceStatus{v1.ResourceStorage: v1.PersistentVolumeClaimNodeResizePending}
		c.claim.Status.Conditions = []v1.PersistentVolumeClaimCondition{{Type: v1.PersistentVolumeClaimFileSystemResizePending}}
	}
	want := func(want string) {
		t.Helper()
		s := c.claim.Status
		if got := fmt.Sprintf("%s %q %d", s.Capacity.Storage(), s.AllocatedResourceStatuses[v1.ResourceStorage], len(s.Conditions)); got != want {
			t.Errorf("the claim's capacity, status and count of conditions are %s, want %s", got, want)
		}
	}
	ask("2Gi")
	c.start(pod)
	want(`2Gi "" 0`)

	ask("9Gi")
	c.edit(func() { c.failures["Expand"] = status.Error(codes.PermissionDenied, "too large") })
	pod = c.resync(pod)
	want(`2Gi "NodeResizeInProgress" 2`)
	c.claim.Spec.Resources.Requests[v1.ResourceStorage] = resource.MustParse("3Gi")
	pod = c.resync(pod)
	want(`2Gi "NodeResizeInfeasible" 2`)

	ask("3Gi")
	c.edit(func() { clear(c.failures) })
	c.resync(c.resync(pod))
	want(`3Gi "" 0`)
	c.wantCalls("Stage", "Publish", "Expand", "Expand", "Expand", "Expand")
	if event := <-c.events.Events; c.size != 3<<30 || !strings.Contains(event, "FileSystemResizeSuccessful") {
		t.Errorf("the volume has %d bytes, and the first event is %q", c.size, event)
	}
}

func TestCSINodeFollowsADriversRegistrationUpgradeAndRemoval(t *testing.T) {
	c := newCluster(newFixture(t))
	c.until("the driver was announced", func() bool {
		return c.node.Labels["zone"] == "a" && c.node.Annotations["csi.volume.kubernetes.io/nodeid"] == `{"disk.example.com":"i-1"}` &&
			c.csiNode.OwnerReferences[0].UID == "node" && c.csiNode.Spec.Drivers[0].TopologyKeys[0] == "zone"
	})
	c.edit(func() { c.limit = 5 })
	must(t, c.drivers.Register(t.Context(), driverName, "unix://"+c.socket, []string{"1.0.0"}))
	c.drivers.Deregister(driverName, c.socket)
	c.start(claimPod("a", 0))
	c.edit(func() { c.node.UID, c.node.Labels = "again", nil })
	c.until("a new Node got the upgraded driver", func() bool {
		return c.node.Labels["zone"] == "a" && c.csiNode != nil && c.csiNode.OwnerReferences[0].UID == "again" && *c.csiNode.Spec.Drivers[0].Allocatable.Count == 5
	})
	c.drivers.Deregister(driverName, "unix://"+c.socket)
	c.until("the driver was withdrawn", func() bool { return len(c.csiNode.Spec.Drivers)+len(c.node.Annotations) == 0 })
	c.edit(func() { c.node.Labels["zone"] = "b" })
	if err := c.drivers.Register(t.Context(), driverName, c.socket, []string{"1.0.0"}); !strings.Contains(fmt.Sprint(err), "collision") {
		t.Errorf("got %v, want a collision of labels", err)
	}
}

func TestAnInTreeCloudVolumeGoesToItsCSIDriver(t *testing.T) {
	c := newCluster(newFixture(t))
	c.edit(func() { c.settings.AttachRequired = new(false) })
	must(t, c.drivers.Register(t.Context(), "ebs.csi.aws.com", c.socket, []string{"1.0.0"}))
	c.pv.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{AWSElasticBlockStore: &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "vol-1"}}
	c.wantFailure(claimPod("a", 0), "NodeStageVolume of driver ebs.csi.aws.com")
	c.wantFailure(podWith("b", v1.VolumeSource{AWSElasticBlockStore: c.pv.Spec.AWSElasticBlockStore}), "NodeStageVolume of driver ebs.csi.aws.com")
}

func TestReleasingABindSparesWhatTheHostMountedOverItsSource(t *testing.T) {
	for _, subPath := range []string{"", "part"} {
		f, pod := newFixture(t), claimPod("a", 0)
		host := f.root + "/host"
		must(t, os.Mkdir(host, 0o755))
		must(t, unix.Mount("tmpfs", host, "tmpfs", 0, ""))
		must(t, unix.Mount("", host, "", unix.MS_SHARED, ""))
		must(t, os.MkdirAll(host+"/disk/part", 0o755))
		f.bindLocal(host + "/disk")
		pod.Spec.Containers[0].VolumeMounts[0].SubPath = subPath
		path, covered := f.start(pod), host+"/disk/"+subPath
		must(t, unix.Mount("tmpfs", covered, "tmpfs", 0, ""))
		write(t, covered+"/rows", "the host's")
		wantText(t, path+"/rows", "the host's")
		must(t, f.RemovePodDir("a"))
		wantText(t, covered+"/rows", "the host's")
		must(t, safepath.Unmount(host))
		f.remove("a")
	}
}

func TestAnImageVolumeIsLeftToTheRuntime(t *testing.T) {
	f, pod := newFixture(t), podWith("a", v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: "model:1"}})
	f.options.FindImage = func(_ context.Context, _ *v1.Pod, source *v1.ImageVolumeSource) (*rt.ImageSpec, error) {
		return &rt.ImageSpec{Image: "id of " + source.Reference}, nil
	}
	pod.Spec.Containers[0].VolumeMounts[0].SubPath = "weights"
	f.start(pod)
	mounts, _, err := f.Mounts(t.Context(), pod, &pod.Spec.Containers[0], nil)
	must(t, err)
	if m := mounts[0]; m.GetImage().GetImage() != "id of model:1" || m.GetImageSubPath() != "weights" || m.GetHostPath() != "" || !m.GetReadonly() {
		t.Errorf("the mount is %v", m)
	}
	f.options.Gates.Given = map[string]bool{"ImageVolume": false}
	f.wantFailure(podWith("b", pod.Spec.Volumes[0].VolumeSource), "turn ImageVolume off")
}

func TestAnNFSExportIsFormattedForMount(t *testing.T) {
	for server, want := range map[string]string{"files": "files:/x", "fd00::1": "[fd00::1]:/x", "[fd00::1]": "[fd00::1]:/x", "-o": ""} {
		if got, err := exportOf(&v1.NFSVolumeSource{Server: server, Path: "/x"}); got != want || (err != nil) != (want == "") {
			t.Errorf("%s gives %q, %v, want %q", server, got, err, want)
		}
	}
}

func TestAHugePageLimitIsRoundedUpToWholePages(t *testing.T) {
	if got := hugePageOptions(2<<20, new(resource.MustParse("3Mi"))); got != "pagesize=2097152,size=4194304" {
		t.Errorf("got %q", got)
	}
}
