package guards

import (
	"bufio"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/labtest"
)

// It is serial because it also removes the logs of all pods.
func TestLogsThatAreRemovedFromUnderARunningPodComeBack(t *testing.T) {
	f := serial(t)
	pod := f.Start(f.once("talker", "trap 'exit 0' TERM; while :; do cat /shared/word; sleep 0.2; done 2>/dev/null"))
	folder := fmt.Sprintf("/var/log/pods/%s_%s_%s", f.NS, pod.Name, pod.UID)
	link := fmt.Sprintf("/var/log/containers/%s_%s_app-*.log", pod.Name, f.NS)
	stream, err := f.Pods.GetLogs(pod.Name, &v1.PodLogOptions{Follow: true}).Stream(f.Ctx)
	f.Must(err)
	defer func() { _ = stream.Close() }()
	followed := bufio.NewScanner(stream)

	for i, path := range []string{folder, folder + "/app", folder + "/app/0.log", link, "/var/log/containers", "/var/log/pods"} {
		// It fails if the agent is quicker to make a file than it is to remove the folder.
		f.On(node, "rm -r "+path+" || rm -r "+path)
		word := fmt.Sprint("word", i)
		f.put("shared/word", word+"\n")
		f.Eventually("the log, after the removal of "+path, func() error {
			text, err := f.Pods.GetLogs(pod.Name, &v1.PodLogOptions{}).DoRaw(f.Ctx)
			linked := f.On(node, "cat "+link+" 2>&1; true")
			return labtest.Want(strings.Contains(string(text), word) && strings.Contains(linked, word), "it has %q (error: %v), and its link %q", text, err, linked)
		})
		for followed.Text() != word {
			f.Must(labtest.Want(followed.Scan(), "the follower's stream ended after the removal of %s: %v", path, followed.Err()))
		}
	}
	f.AssertUndisturbed(pod)
}
