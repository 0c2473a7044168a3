package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/labtest"
)

const (
	// restoreLimit is a little more than stock's polling takes to bring files back.
	restoreLimit = 100 * time.Second

	// lookAtFiles prints allFiles in a container that lacks nothing.
	lookAtFiles = `echo $(cat /config/a /secret/a /config-a /secret-a) $(cd /var/run/secrets/kubernetes.io/serviceaccount; ` +
		`for file in token ca.crt namespace; do [ -s $file ] && echo $file; done) $(grep -q "$POD" /etc/hosts && echo hosts)`
	allFiles = "<0><0><0><0> token ca.crt namespace hosts"

	// tick logs the time each second, and exits once, on a cue.
	tick = `trap 'exit 0' TERM; until rm "/journal/$POD.exit" 2>/dev/null; do date +%s; sleep 1; done; exit 1`
)

// removal returns a script that does to a pod's files what one of the usual clean-up scripts does.
// The agent may put files back while it runs, so only the first command must succeed.
func removal(pod *v1.Pod, random *rand.Rand) string {
	ways := []string{`find "$@" -type f -delete`, `find "$@" -mindepth 1 -delete`, `for volume; do rm -f "$volume"/*; done`}
	return fmt.Sprintf(`cd /var/lib/kubelet/pods/%[1]s
set -- volumes/kubernetes.io~configmap/* volumes/kubernetes.io~secret/* volumes/kubernetes.io~projected/*
ls -d "$@"
%[2]s || true
rm -rf %[3]s || true`, pod.UID, ways[random.IntN(len(ways))], hostFiles(pod))
}

// hostFiles names a pod's hosts file and its log folder.
func hostFiles(pod *v1.Pod) string {
	return fmt.Sprintf("/var/lib/kubelet/pods/%[1]s/etc-hosts /var/log/pods/%[2]s_%[3]s_%[1]s", pod.UID, pod.Namespace, pod.Name)
}

// removeFiles takes a running pod's ConfigMap, Secret and token files, its hosts file and its log folder away.
// It must get them back. Then they are taken again just as the container exits, and its next run must have them.
func (r *run) removeFiles(ctx context.Context, n *node, random *rand.Rand) error {
	name := n.newName()
	objects := pair{r, name}
	if err := objects.create(ctx, "<0>"); err != nil {
		return err
	}
	pod := newPod(name, n, container(crasher, lookAtFiles+` >>"/journal/$POD.seen"; `+tick))
	objects.mountIn(pod)
	release, err := r.suspendKills(ctx, n) // a new agent writes every volume anyway
	if err != nil {
		return err
	}
	defer release()
	if pod, err = r.startPod(ctx, pod); err != nil {
		return err
	}
	if err := eventually(ctx, "pod "+name+" to have its files and its log", r.hasFiles(ctx, n, name, time.Now())); err != nil {
		return err
	}
	if _, err := n.sh(ctx, removal(pod, random)); err != nil {
		return err
	}
	r.results.problem(within(ctx, restoreLimit, "pod "+name+" to get its files and its log back", r.hasFiles(ctx, n, name, time.Now())))

	before, err := n.seenAtStart(ctx, name)
	if err != nil {
		return err
	}
	if _, err := n.sh(ctx, removal(pod, random)+"\ntouch "+journalDir+"/"+name+".exit"); err != nil {
		return err
	}
	r.results.problem(within(ctx, restoreLimit, "pod "+name+" to run again after its files were removed", func() error {
		seen, err := n.seenAtStart(ctx, name)
		if len(seen) <= len(before) {
			return errors.Join(err, errors.New("it has not"))
		}
		for _, line := range seen {
			r.results.problem(labtest.Want(line == allFiles, "a container of pod %s started with %q, want %q", name, line, allFiles))
		}
		return nil
	}))
	return errors.Join(r.deletePod(ctx, n, name), objects.delete(ctx))
}

// hasFiles returns a check that the container and the node have a pod's files, and that its log has a line from after a moment.
func (r *run) hasFiles(ctx context.Context, n *node, name string, since time.Time) func() error {
	return func() error {
		pod, err := r.pods().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		id := strings.TrimPrefix(labtest.StatusOf(pod, crasher).ContainerID, "containerd://")
		lacking := n.withRuntime(func(runtime rt.RuntimeServiceClient) error {
			reply, err := runtime.ExecSync(ctx, &rt.ExecSyncRequest{ContainerId: id, Cmd: []string{"sh", "-c", lookAtFiles}, Timeout: 60})
			seen := strings.TrimSpace(string(reply.GetStdout()))
			return errors.Join(err, labtest.Want(seen == allFiles, "it sees %q, want %q", seen, allFiles))
		})
		line, unread := r.pods().GetLogs(name, &v1.PodLogOptions{TailLines: new(int64(1))}).DoRaw(ctx)
		logged, _ := strconv.ParseInt(strings.TrimSpace(string(line)), 10, 64) // anything else is too old
		_, gone := n.sh(ctx, "ls -d "+hostFiles(pod))
		return errors.Join(lacking, gone, unread, labtest.Want(logged > since.Unix(), "its log ends with %q", line))
	}
}
