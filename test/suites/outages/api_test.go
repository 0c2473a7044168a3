package outages

import (
	"errors"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"

	"keelson/test/harness/labtest"
)

func TestPodsAndServicesOutlastTenMinutesWithoutTheAPIServer(t *testing.T) {
	f := begin(t)
	outage := 10 * time.Minute
	if testing.Short() {
		outage = 10 * time.Second
	}
	ip := f.expose("web")
	sick := f.pod("sick", "rm -f /board/ill; "+labtest.Idle)
	sick.Spec.Containers[0].LivenessProbe = labtest.ExecProbe("[ ! -e /board/ill ]")
	tired := f.pod("tired", labtest.Idle)
	tired.Spec.Containers[0].ReadinessProbe = labtest.ExecProbe("[ ! -e /board/rest ] || { touch /board/rested; false; }")
	web, job := f.Start(f.pod("web", serving("echo hello"))), f.Start(f.job("job"))
	f.Start(sick)
	f.Start(tired)
	f.Eventually("the Service", answers(ip, "hello", 2*time.Second))

	f.Cleanup(func() {
		if _, running := cluster.Hub.PID("kube-apiserver"); !running {
			f.Must(cluster.StartAPIServer(f.Ctx))
		}
	})
	f.Must(cluster.StopAPIServer(f.Ctx))
	for end := time.Now().Add(outage); time.Now().Before(end); time.Sleep(time.Second) {
		f.Must(answers(ip, "hello", promptly)())
	}
	// Only now, to show that the agent is still at work.
	for _, cue := range []string{"ill", "rest", "job"} {
		f.cue(cue)
	}
	f.Eventually("the liveness probe to restart its container", f.hasRun("sick", 2))
	f.Eventually("the job to end", f.hasStopped(job))
	f.Eventually("the readiness probe to fail", func() error {
		_, err := node.ReadFile(f.Ctx, f.board+"/rested")
		return err
	})

	f.Must(cluster.StartAPIServer(f.Ctx))
	f.soon("the statuses were true", func() {
		f.AwaitEnd("job", v1.PodSucceeded)
		f.Await("sick", "shows its restart", labtest.Restarted("app", 1))
		f.Await("tired", "shows its failed probe", func(p *v1.Pod) bool { return !labtest.StatusOf(p, "app").Ready })
		f.Await("web", "is Ready", labtest.Restarted("app", 0))
	})
	f.Must(errors.Join(f.RunsOnly(node, web), f.hasRun("job", 1)(), f.hasRun("tired", 1)()))
}

func TestPodsMarkedUnreadyInAPartitionAreReadyWhenItHeals(t *testing.T) {
	f := begin(t)
	pod := f.Start(f.pod("steady", labtest.Idle))
	heal := f.cutOff()
	f.Await(pod.Name, "is marked unready by the control plane", func(p *v1.Pod) bool { return !labtest.IsReady(p) })

	heal()
	f.soon("the node and the pod were Ready", func() {
		f.Eventually("the node to be Ready", func() error { return f.NodeIsReady(node) })
		f.Await(pod.Name, "is Ready again", labtest.Restarted("app", 0))
	})
	f.Must(f.RunsOnly(node, pod))
}

func TestASilentlyDeadConnectionIsReplacedBeforeTheNodeIsNotReady(t *testing.T) {
	f := begin(t)
	pod := f.Start(f.pod("steady", labtest.Idle))
	readySince := func() string {
		text, err := cluster.Kubectl(f.Ctx, "get", "node", node.Name, `-o=jsonpath={.status.conditions[?(@.type=="Ready")]['status','lastTransitionTime']}`)
		f.Must(errors.Join(err, labtest.Want(strings.HasPrefix(text, "True"), "the node's Ready condition is %q", text)))
		return text
	}
	before := readySince()
	ports := strings.Fields(f.On(node, `ss -Htn state established 'dport = :6443' | awk '{ sub(/.*:/, "", $3); print $3 }'`))
	f.Must(labtest.Want(len(ports) > 0, "the node has no connection to the API server"))

	f.cutOff(ports...) // for the rest of the test
	died := time.Now()
	f.Eventually("the lease to be renewed", func() error {
		lease, err := f.Client.CoordinationV1().Leases(v1.NamespaceNodeLease).Get(f.Ctx, node.Name, metav1.GetOptions{})
		f.Must(err)
		return labtest.Want(lease.Spec.RenewTime.After(died), "it last was at %v", lease.Spec.RenewTime)
	})
	t.Log("the lease was renewed after", time.Since(died).Round(time.Second))
	// Both halves' watches work again.
	ip := f.expose("web")
	f.Start(f.pod("web", serving("echo hello")))
	f.Eventually("a new Service", answers(ip, "hello", 2*time.Second))
	if after := readySince(); after != before {
		t.Errorf("the node's Ready condition went from %q to %q", before, after)
	}
	f.AssertUndisturbed(pod)
}

func TestAReplacedClientCAIsUsedWithoutARestart(t *testing.T) {
	f := begin(t)
	ours, noOurs := cluster.CA()
	stranger, _, noStranger := cert.GenerateSelfSignedCertKey("stranger", nil, nil)
	config, noConfig := rest.TLSConfigFor(cluster.Config)
	f.Must(errors.Join(noOurs, noStranger, noConfig))
	config.InsecureSkipVerify = true // the node's own certificate is self-signed
	client, file := cluster.Hub.HTTP(config), f.board+"/clients.crt"
	client.Timeout = promptly

	f.Must(node.WriteFile(f.Ctx, file, string(stranger), 0o644))
	f.RestartAgent(node, "--client-ca-file="+file)
	for _, step := range []struct {
		ca   []byte
		want int
	}{{stranger, http.StatusUnauthorized}, {ours, http.StatusOK}, {stranger, http.StatusUnauthorized}} {
		f.Must(node.WriteFile(f.Ctx, file, string(step.ca), 0o644))
		f.Eventually("the administrator to get "+http.StatusText(step.want), func() error {
			reply, err := client.Get("https://" + net.JoinHostPort(node.IP, "10250") + "/pods")
			if err != nil {
				return err
			}
			return errors.Join(reply.Body.Close(), labtest.Want(reply.StatusCode == step.want, "the answer is %s", reply.Status))
		})
	}
}
