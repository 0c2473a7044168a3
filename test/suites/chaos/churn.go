package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"keelson/test/harness/labtest"
)

const (
	// journalDir is on the node, and not on the disk that gets filled. Each run of each
	// container adds a line to a file there, so a restart shows whatever the status says.
	journalDir = "/mnt/journal"
	// crasher names the one container that has cause to run twice.
	crasher = "crasher"
	// once names the containers under restartPolicy: Never. Nothing excuses a second run of those.
	once = "work"
)

// A workload creates its pod or Job, checks it and deletes it.
type workload func(r *run, ctx context.Context, n *node, name string, random *rand.Rand) error

func workloads() []workload {
	return []workload{(*run).web, (*run).job, (*run).crashing, (*run).deletedEarly, (*run).edited}
}

func (r *run) pods() corev1.PodInterface { return r.cluster.Client.CoreV1().Pods(namespace) }

func (n *node) newName() string { return fmt.Sprintf("churn-%s-%d", n.Name, n.made.Add(1)) }

func (r *run) runWorkload(ctx context.Context, n *node, l workload, random *rand.Rand) error {
	name := n.newName()
	if err := l(r, ctx, n, name, random); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	r.results.count(churned, 1)
	return eventually(ctx, "the pods of "+name+" to go", r.areGone(ctx, name))
}

func (r *run) areGone(ctx context.Context, app string) func() error {
	return func() error {
		left, err := r.pods().List(ctx, metav1.ListOptions{LabelSelector: "app=" + app})
		if err != nil {
			return err
		}
		return labtest.Want(len(left.Items) == 0, "%d are left", len(left.Items))
	}
}

func container(name, script string) v1.Container {
	c := labtest.Shell(name, fmt.Sprintf(`echo "$POD %s" >>/journal/runs; %s`, name, script))
	c.Image = labtest.PeerImage
	c.Env = []v1.EnvVar{{Name: "POD", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.name"}}}}
	c.VolumeMounts = []v1.VolumeMount{{Name: "journal", MountPath: "/journal"}, {Name: "scratch", MountPath: "/scratch"}}
	return c
}

// server has probes whose timeouts a loaded machine meets.
func server() v1.Container {
	c := container("app", "exec /peer serve")
	listens := v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt(labtest.PeerPort)}}
	c.StartupProbe = &v1.Probe{ProbeHandler: listens, PeriodSeconds: 1, TimeoutSeconds: 60, FailureThreshold: 1000}
	c.LivenessProbe = &v1.Probe{ProbeHandler: listens, PeriodSeconds: 2, TimeoutSeconds: 60}
	c.ReadinessProbe = &v1.Probe{ProbeHandler: listens, PeriodSeconds: 2, TimeoutSeconds: 60}
	return c
}

func newPod(name string, n *node, containers ...v1.Container) *v1.Pod {
	pod := labtest.NewPod(name, n.Node, containers...)
	pod.Labels = map[string]string{"app": name}
	pod.Spec.Volumes = []v1.Volume{
		{Name: "journal", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: journalDir, Type: new(v1.HostPathDirectoryOrCreate)}}},
		{Name: "scratch", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}}},
	}
	return pod
}

func newService(app string) *v1.Service {
	return &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: app},
		Spec:       v1.ServiceSpec{Selector: map[string]string{"app": app}, Ports: []v1.ServicePort{{Port: labtest.PeerPort}}},
	}
}

func (r *run) await(ctx context.Context, name, what string, met func(*v1.Pod) bool) (pod *v1.Pod, err error) {
	err = eventually(ctx, "pod "+name+" to be "+what, func() (err error) {
		if pod, err = r.pods().Get(ctx, name, metav1.GetOptions{}); err != nil {
			return err
		}
		return labtest.Want(met(pod), "its status is %s", pod.Status.String())
	})
	return pod, err
}

func (r *run) startPod(ctx context.Context, pod *v1.Pod) (*v1.Pod, error) {
	if _, err := r.pods().Create(ctx, pod, metav1.CreateOptions{}); err != nil {
		return nil, err
	}
	return r.await(ctx, pod.Name, "Ready", labtest.IsReady)
}

// deletePod notes a pod's restart counts first.
func (r *run) deletePod(ctx context.Context, n *node, name string) error {
	pod, err := r.pods().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	n.see(pod)
	return r.pods().Delete(ctx, name, metav1.DeleteOptions{})
}

// serve runs a pod until it is Ready and use has returned.
func (r *run) serve(ctx context.Context, n *node, pod *v1.Pod, use func() error) error {
	if _, err := r.startPod(ctx, pod); err != nil {
		return err
	}
	if err := use(); err != nil {
		return err
	}
	return r.deletePod(ctx, n, pod.Name)
}

func runsOf(container string) int {
	if container == crasher {
		return 2
	}
	return 1
}

// web has an init container, probes, a ConfigMap, a Secret, a subPath and a Service that must come to answer on both nodes.
func (r *run) web(ctx context.Context, n *node, name string, _ *rand.Rand) error {
	services, objects := r.cluster.Client.CoreV1().Services(namespace), pair{r, name}
	service, noService := services.Create(ctx, newService(name), metav1.CreateOptions{})
	if err := errors.Join(objects.create(ctx, name), noService); err != nil {
		return err
	}
	app := server()
	app.ReadinessProbe = labtest.ExecProbe(`[ "$(cat /config-a /secret/a /scratch/init)" = "$POD$POD$POD" ]`)
	app.ReadinessProbe.PeriodSeconds = 5
	pod := newPod(name, n, app)
	pod.Spec.InitContainers = []v1.Container{container("init", `echo "$POD" >/scratch/init`)}
	objects.mountIn(pod)
	if err := r.serve(ctx, n, pod, func() error {
		return r.eachNode(ctx, func(ctx context.Context, from *node) error { return awaitAnswer(ctx, from.Dial, addressOf(service)) })
	}); err != nil {
		return err
	}
	return errors.Join(services.Delete(ctx, name, metav1.DeleteOptions{}), objects.delete(ctx))
}

// job runs to its end. Its controller replaces a pod whose start a fault has spoilt.
func (r *run) job(ctx context.Context, n *node, name string, _ *rand.Rand) error {
	jobs := r.cluster.Client.BatchV1().Jobs(namespace)
	pod := newPod(name, n, container(once, "sleep 1"))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	job, err := jobs.Create(ctx, &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       batchv1.JobSpec{Template: v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels}, Spec: pod.Spec}},
	}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	if err := eventually(ctx, "the Job to succeed", func() (err error) {
		if job, err = jobs.Get(ctx, name, metav1.GetOptions{}); err != nil {
			return err
		}
		return labtest.Want(job.Status.Succeeded == 1, "its status is %s", job.Status.String())
	}); err != nil {
		return err
	}
	pods, err := r.pods().List(ctx, metav1.ListOptions{LabelSelector: "app=" + name})
	if err != nil {
		return err
	}
	for i := range pods.Items {
		n.see(&pods.Items[i])
	}
	n.tally.failedPods[name] = int(job.Status.Failed)
	return jobs.Delete(ctx, name, metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)})
}

// crashing exits once, beside a sidecar that must not notice.
func (r *run) crashing(ctx context.Context, n *node, name string, random *rand.Rand) error {
	app := server()
	app.Name, app.Command = crasher, container(crasher, "[ -e /scratch/crashed ] || { touch /scratch/crashed; exit 1; }; exec /peer serve").Command
	sidecar := container("sidecar", labtest.Idle)
	sidecar.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	pod := newPod(name, n, app)
	pod.Spec.InitContainers = []v1.Container{sidecar}
	return r.serve(ctx, n, pod, func() error { return pause(ctx, random, 0, 2*time.Second) })
}

// deletedEarly is deleted at some point of its start, and half the time by force.
func (r *run) deletedEarly(ctx context.Context, n *node, name string, random *rand.Rand) error {
	if _, err := r.pods().Create(ctx, newPod(name, n, container("app", labtest.Idle)), metav1.CreateOptions{}); err != nil {
		return err
	}
	if err := pause(ctx, random, 0, time.Second); err != nil {
		return err
	}
	if err := r.pods().Delete(ctx, name, *metav1.NewDeleteOptions(random.Int64N(2))); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

// moveEndpoint takes a pod that keeps answering out of the steady Service, and puts it back.
func (r *run) moveEndpoint(ctx context.Context, random *rand.Rand) error {
	pod := r.nodes[random.IntN(len(r.nodes))].steady[1]
	for _, app := range []string{"resting", steadyApp} {
		if err := pause(ctx, random, 2*time.Second, 8*time.Second); err != nil {
			return err
		}
		patch := fmt.Appendf(nil, `{"metadata":{"labels":{"app":%q}}}`, app)
		if _, err := r.pods().Patch(ctx, pod.Name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
			return err
		}
		r.results.count("changes to the endpoints under load", 1)
	}
	return nil
}
