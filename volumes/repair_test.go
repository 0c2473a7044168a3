package volumes

import (
	"context"
	"errors"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"keelson/internal/inotify"
	"keelson/internal/safepath"
)

func shell(t *testing.T, dir, script string) {
	t.Helper()
	command := exec.Command("sh", "-ec", script)
	command.Env = append(os.Environ(), "V="+dir)
	if out, err := command.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
}

// mounts does what precedes a container's restart, when nothing has asked for a Sync.
func (f *fixture) mounts(pod *v1.Pod) (paths []string, err error) {
	mounts, _, err := f.Mounts(f.t.Context(), pod, &pod.Spec.Containers[0], nil)
	for _, mount := range mounts {
		paths = append(paths, mount.HostPath)
	}
	return paths, err
}

func (f *fixture) mustMount(pod *v1.Pod) []string {
	f.t.Helper()
	paths, err := f.mounts(pod)
	must(f.t, err)
	return paths
}

func nestedPod() *v1.Pod { return configMapPod(v1.KeyToPath{Key: "key", Path: "conf/key"}) }

func TestNoContainerStartsOnDamagedFilesEvenInAnOutage(t *testing.T) {
	for script, restarts := range map[string]bool{
		`rm "$V"/conf`: false, `rm "$V"/..data`: false, `rm "$V"/conf/key`: false, `find "$V" -mindepth 1 -delete`: false,
		`echo -n bad >"$V"/conf/key`: false, `chmod 0 "$V"/conf/key`: false, `chown 7 "$V"/conf/key`: false, `chmod 600 "$V" "$V"/conf/`: false,
		`rm "$V"/conf; mkdir "$V"/conf`: false, `rm "$V"/..data; mkdir -p "$V"/..data/x`: false, `ln -sfn /etc "$V"/conf`: false,
		`rm -r "$V"`: true, `rm -r "$V"; ln -s /nowhere "$V"`: true, `mv "$V" "$V".old; mkdir "$V"`: true, `rm -r "${V%/volumes/*}"`: true,
	} {
		t.Run(script, func(t *testing.T) {
			f, pod := newFixture(t), nestedPod()
			dir := f.start(pod)
			f.outage = errors.New("connection refused")
			shell(t, dir, script)
			f.mustMount(pod)
			wantText(t, dir+"/conf/key", "one")
			wantAccess(t, dir, "drwxrwxrwx 0:0")
			wantAccess(t, dir+"/conf", "drwxr-xr-x 0:0")
			wantAccess(t, dir+"/conf/key", "-rw-r--r-- 0:0")
			if slices.Contains(f.restarts, "app") != restarts {
				t.Errorf("restarted %v; want a restart: %t", f.restarts, restarts)
			}
			f.remove("a")
		})
	}
}

func TestFilesFoundOnDiskServeOnlyIfNoneIsMissing(t *testing.T) {
	for _, pod := range []*v1.Pod{configMapPod(), nestedPod()} {
		f := newFixture(t)
		dir := f.start(pod)
		f.outage = errors.New("connection refused")
		f.restart()
		f.start(pod)
		shell(t, dir, `find "$V" -type f -delete`)
		f.mustMount(pod)
		shell(t, dir, `grep -Rq one "$V"/* && find "$V" -type f -delete`)
		f.restart()
		f.wantFailure(pod, "is missing")
	}
}

func TestAnEmptyDirIsMadeAgain(t *testing.T) {
	f, pod := newFixture(t), emptyDirPod()
	pod.Spec.SecurityContext.FSGroup = new(int64(2000))
	dir := f.start(pod)
	must(t, os.Remove(dir))
	wantAccess(t, f.mustMount(pod)[0], "dgrwxrwxrwx 0:2000")
	if !slices.Equal(f.restarts, []string{"app"}) {
		t.Errorf("restarted %v, want the container that holds the deleted folder", f.restarts)
	}
}

func TestAPodsMountOverAnEmptyDirIsLeftAlone(t *testing.T) {
	f, pod := newFixture(t), emptyDirPod()
	pod.Spec.SecurityContext.FSGroup = new(int64(2000))
	dir := f.start(pod)
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=700"))
	wantAccess(t, f.start(pod), "drwx------ 0:0")
	f.restart()
	f.start(pod)
	must(t, safepath.Unmount(dir))
	if f.start(pod); len(f.restarts) > 0 {
		t.Errorf("restarted %v", f.restarts)
	}
}

func TestAnUnmountedVolumeIsMountedAgainWithoutTheAPI(t *testing.T) {
	f, pod, source := newFixture(t), claimPod("a", 0), t.TempDir()
	write(t, source+"/rows", "kept")
	f.bindLocal(source)
	must(t, safepath.Unmount(f.start(pod)))
	f.outage = errors.New("connection refused")
	wantText(t, f.mustMount(pod)[0]+"/rows", "kept")

	f, pod = newFixture(t), tokenPod()
	must(t, safepath.Unmount(f.start(pod)))
	f.outage = errors.New("connection refused")
	dir := f.mustMount(pod)[0]
	wantText(t, dir+"/token", "one")
	if mounted, err := safepath.IsMountPoint(dir); !mounted {
		t.Errorf("the token is not on a tmpfs: %v", err)
	}
}

func TestAnUnmountedCSIVolumeIsStagedAndPublishedAgain(t *testing.T) {
	c, pod := newCluster(newFixture(t)), claimPod("a", 0)
	write(t, c.data+"/rows", "kept")
	path := c.start(pod)
	stages, err := filepath.Glob(c.root + "/plugins/kubernetes.io/csi/*/*/globalmount")
	must(t, errors.Join(err, safepath.Unmount(path), safepath.Unmount(stages[0])))
	wantText(t, c.mustMount(pod)[0]+"/rows", "kept")
	c.wantCalls("Stage", "Publish", "Stage", "Publish")
	c.wantClean("a")
}

func TestAMountedClaimServesAfterARestartThoughItCannotBeRead(t *testing.T) {
	f, pod, source := newFixture(t), claimPod("a", 0), t.TempDir()
	write(t, source+"/rows", "kept")
	f.bindLocal(source)
	f.pv.Annotations = map[string]string{groupAnnotation: "77"}
	f.start(pod)
	f.outage = errors.New("connection refused")
	f.restart()
	dir := f.start(pod)
	wantText(t, dir+"/rows", "kept")
	if next, err := f.Sync(t.Context(), pod); err != nil || next.IsZero() || !slices.Equal(f.SupplementalGroups(pod), []int64{77}) {
		t.Errorf("got %v, %v and the groups %v; want another try, and 77", next, err, f.SupplementalGroups(pod))
	}
	must(t, safepath.Unmount(dir))
	f.restart()
	f.wantFailure(pod, "connection refused")
}

// run runs the checks until stop is called, or the test ends.
func (f *fixture) run() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = f.Run(ctx) })
	stop = func() { cancel(); running.Wait() }
	f.t.Cleanup(stop)
	return stop
}

// eventually's limit is far below fullCheckInterval, and only turns a hang into a message.
func eventually(t *testing.T, what string, met func() bool) {
	t.Helper()
	for end := time.Now().Add(time.Minute); !met(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("waited in vain until %s", what)
		}
	}
}

// awaitWatched waits until a volume has been checked, so that only the kernel can tell of a change.
func (f *fixture) awaitWatched() {
	s, _ := f.find("a", "data")
	eventually(f.t, "the volume was checked", func() bool { return !s.needsCheck.Load() })
	must(f.t, s.run(f.t.Context(), func() error { return nil }))
}

func TestDamageWakesThePod(t *testing.T) {
	for name, c := range map[string]struct {
		pod    *v1.Pod
		script string
	}{
		"file":     {nestedPod(), `echo -n bad >"$V"/conf/key`},
		"link":     {nestedPod(), `rm "$V"/conf`},
		"emptyDir": {emptyDirPod(), `rmdir "$V"`},
		"tmpfs":    {tokenPod(), `mkdir "$V".held; mount --bind "$V" "$V".held; umount "$V"`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			dir := f.start(c.pod)
			f.run()
			f.awaitWatched()
			if len(f.refreshes) > 0 {
				t.Fatal("the pod was woken for a volume that is whole")
			}
			shell(t, dir, c.script)
			eventually(t, "the pod was woken", func() bool { return len(f.refreshes) > 0 })
			_, err := f.Sync(t.Context(), c.pod)
			if _, ready := f.find("a", "data"); err != nil || !ready.isIntact(noWatch) {
				t.Errorf("the volume was not repaired: %v", err)
			}
		})
	}
}

func TestACSIVolumesVolDataIsRestored(t *testing.T) {
	t.Parallel()
	c := newCluster(newFixture(t))
	record := filepath.Dir(c.start(claimPod("a", 0))) + "/vol_data.json"
	stop := c.run()
	c.awaitWatched()
	must(t, os.Remove(record))
	eventually(t, "the record was back", func() bool { return exists(record) })
	stop()
	c.boot()
	c.register()
	c.wantClean("a")
	c.wantCalls("Stage", "Publish", "Unpublish", "Unstage")
}

func TestAMountPointNamedLikeAVersionIsKept(t *testing.T) {
	f, pod := newFixture(t), configMapPod()
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "cache", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}})
	pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, v1.VolumeMount{Name: "cache", MountPath: "/data/..cache"})
	dir := f.start(pod)
	write(t, dir+"/..cache/mark", "kept")
	f.config = map[string]string{"key": "two"}
	wantText(t, f.start(pod)+"/key", "two")
	wantText(t, dir+"/..cache/mark", "kept")
	if _, ready := f.find("a", "data"); !ready.isIntact(noWatch) {
		t.Error("the volume counts as damaged")
	}
}

func TestARepairThatDoesNotHelpIsNotRepeatedUntilTheFullCheck(t *testing.T) {
	f, pod := newFixture(t), configMapPod()
	// To chown this group means "no change", so the files never get it, as on a file system without owners.
	pod.Spec.SecurityContext.FSGroup = new(int64(math.MaxUint32))
	_, err := f.Sync(t.Context(), pod)
	must(t, err)
	s, ready := f.find("a", "data")
	for range 4 {
		asked := len(f.refreshes)
		if f.check(s, &inotify.Watcher[*volumeState]{}); len(f.refreshes) > asked {
			must(t, f.reconcile(t.Context(), s))
		}
	}
	if len(f.refreshes) != 1 {
		t.Fatalf("%d repairs were asked for, want one", len(f.refreshes))
	}
	must(t, os.RemoveAll(ready.Path))
	if f.check(s, &inotify.Watcher[*volumeState]{}); len(f.refreshes) != 2 {
		t.Error("the loss of the whole folder was left to the full check")
	}
}

func TestVolDataThatIsRemovedDuringADriversCallIsRestored(t *testing.T) {
	t.Parallel()
	c, pod := newCluster(newFixture(t)), claimPod("a", 0)
	records := []string{c.root + "/pods/a/volumes/kubernetes.io~csi/pv/vol_data.json"}
	c.onCall = func() {
		for _, record := range records {
			_ = os.Remove(record) // it may not have been written yet
		}
	}
	path := c.start(pod)
	if !exists(records[0]) {
		t.Fatal("the first set-up left no vol_data.json")
	}

	staged, err := filepath.Glob(c.root + "/plugins/kubernetes.io/csi/*/*/vol_data.json")
	must(t, errors.Join(err, safepath.Unmount(path)))
	c.mu.Lock()
	records = append(records, staged[0])
	c.mu.Unlock()
	c.mustMount(pod)
	c.run()
	eventually(t, "both records were back", func() bool { return exists(records[0]) && exists(records[1]) })
}
