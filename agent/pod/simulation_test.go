package pod

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/podspec"
)

var (
	histories = flag.Uint64("histories", 100, "how many histories to simulate")
	firstSeed = flag.Uint64("from", 1, "the seed of the first history")
	onlySeed  = flag.Uint64("seed", 0, "simulate this one seed, as many times as -histories says")
	failures  = flag.Int("failures", 1, "stop after this many histories have failed")
)

// settleLimit is how long a node may take to settle once faults have stopped. It outlasts the longest back-off.
const settleLimit = 20 * time.Minute

// TestSimulation plays seeded histories against the real workers.
//
// A seed fixes the pods, what is done to them, and the luck of each call. It does not
// fix the order of goroutines that wake at one instant, the order of maps, or the
// product's own jitter. So a rerun may differ from the history that failed, which is
// why that is printed, and why -seed tries many times.
func TestSimulation(t *testing.T) {
	// Little lives long here, so the usual pace would collect several times in each history.
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	// On one thread a history costs less, and its goroutines seldom change their order.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	root, seed := scratch(t), uint64(0)
	defer func() {
		// A goroutine that never ends makes synctest panic.
		if cause := recover(); cause != nil {
			panic(fmt.Sprintf("seed %d: %v", seed, cause))
		}
	}()
	var done uint64
	var failed, starts int
	for ; done < *histories && failed < *failures; done++ {
		if seed = *onlySeed; seed == 0 {
			seed = *firstSeed + done
		}
		var w *world
		synctest.Test(t, func(t *testing.T) {
			w = newWorld(root, seed)
			(&director{rig: &rig{world: w, t: t}, random: w.dice("director", ""), luck: w.dice("others", "")}).play()
		})
		if (done+1)%5000 == 0 {
			t.Logf("%d histories so far", done+1)
		}
		if starts += len(w.starts); w.violation != "" {
			failed++
			t.Errorf("seed %d: %s\n%sRerun: go test ./agent/pod -run TestSimulation -seed %d", seed, w.violation, w.story(), seed)
			root = scratch(t)
		}
	}
	t.Logf("%d histories, %d failed, %d containers started", done, failed, starts)
}

// A director plays the users and the accidents of one history.
type director struct {
	*rig
	random *rand.Rand
	// back is when the agent starts again, while it is down.
	back time.Time
	made int
	// luck decides what others do. If it is nil, they do nothing.
	luck *rand.Rand
}

func (d *director) oneIn(n int) bool { return d.random.IntN(n) == 0 }

func (d *director) play() {
	d.eventless = d.oneIn(32)
	d.start(true)
	defer func() { d.stop() }()
	synctest.Wait()
	atRest := runtime.NumGoroutine()

	d.do(func() { d.faultRate = pick(d.random, 0.02, 0.05, 0.1, 0.2) })
	if d.luck != nil {
		d.do(func() {
			d.apiDelay, d.losesStarts = pick(d.luck, 0, 0, 100*time.Millisecond, 400*time.Millisecond), d.luck.IntN(2) == 0
		})
	}
	names := pick(d.random, []string{"a"}, []string{"a"}, []string{"a", "b"})
	for range 3 + d.random.IntN(6) {
		name := pick(d.random, names...)
		d.meddle(name)
		d.interfere(name)
		d.pass(upTo(d.random, pick(d.random, 50*time.Millisecond, 300*time.Millisecond, time.Second, 3*time.Second, 20*time.Second)))
	}
	d.do(func() {
		d.faultRate = 0
		d.record(entry{what: "FAULTS STOP"})
	})
	d.stopOthers()
	d.settle(converges, func() string {
		for _, pod := range d.pods {
			if problem := d.unsettled(pod); problem != "" {
				return fmt.Sprint(pod.UID, " ", problem)
			}
		}
		return ""
	})
	if d.luck != nil && d.luck.IntN(8) == 0 {
		d.checkStatusArrives(names[0])
	}
	for _, name := range names {
		d.edit(name, deleted)
	}
	d.settle(noLeak, d.leftovers)
	d.checkGoroutines(atRest)
}

// pass lets time go by, and starts the agent again a while after it has crashed.
func (d *director) pass(pause time.Duration) {
	for end := time.Now().Add(pause); time.Now().Before(end); {
		switch p := d.agent; {
		case p != nil:
			select {
			case <-time.After(time.Until(end)):
			case <-p.dead:
				d.takeDown()
			}
		case d.back.After(end):
			time.Sleep(time.Until(end))
		default:
			time.Sleep(time.Until(d.back))
			d.start(false)
			d.agent.watchAPI(upTo(d.random, pick(d.random, time.Millisecond, 20*time.Millisecond, 2*time.Second)))
		}
	}
}

func (d *director) takeDown() {
	d.stop()
	d.back = time.Now().Add(upTo(d.random, pick(d.random, 100*time.Millisecond, time.Second, 5*time.Second)))
}

// settle waits until check, which runs under the world's lock, finds no problem.
func (d *director) settle(invariant string, check func() (problem string)) {
	for pause, began, over := 500*time.Millisecond, time.Now(), false; !over; pause += pause / 2 {
		d.pass(pause)
		synctest.Wait()
		d.do(func() {
			problem := "the agent is down, or a call is under way"
			if d.agent != nil && !d.agent.crashed && d.pending == 0 {
				problem = check()
			}
			if problem != "" && time.Since(began) > settleLimit {
				d.violate(invariant, "%s", problem)
			}
			over = problem == "" || d.violation != ""
		})
	}
}

// meddle does one thing to a pod, or to the node.
func (d *director) meddle(name string) {
	var pod *v1.Pod
	d.do(func() { pod = d.pods[name] })
	deed := "create"
	if pod != nil {
		deed = pick(d.random, "delete", "delete", "force-delete", "replace", "change image", "resize", "resize", "evict", "debug", "relabel",
			"kill container", "sicken container", "kill sandbox", "crash", "crash", "restart", "reboot", "wait")
	}
	d.do(func() { d.record(entry{what: "* " + strings.ToUpper(deed), subject: name}) })
	switch deed {
	case "create", "replace":
		d.made++
		pod = d.invent(name)
		d.do(func() {
			d.store(name, pod)
			d.lives[pod.UID].safe = true
		})
	case "delete":
		d.edit(name, deleted)
	case "force-delete":
		d.do(func() { d.store(name, nil) })
	case "change image", "resize", "debug", "relabel":
		d.edit(name, func(pod *v1.Pod) { d.revise(pod, deed) })
	case "evict":
		if p := d.agent; p != nil {
			order := Eviction{Reason: "Evicted", Message: "low", Disruption: "low", Grace: pick(d.random, 0, 5*time.Second)}
			d.do(func() { d.lives[pod.UID].safe = false })
			p.parts.Go(func() { _ = p.workers.Evict(p.ctx, pod.UID, order) })
		}
	case "restart":
		d.takeDown()
	default:
		d.do(func() { d.accident(pod, deed) })
	}
}

func (d *director) revise(pod *v1.Pod, deed string) {
	var lasting []*v1.Container
	for c, role := range podspec.Containers(pod) {
		if role == podspec.App || role == podspec.Sidecar {
			lasting = append(lasting, c)
		}
	}
	c, edited := pick(d.random, lasting...), d.lives[pod.UID].edited
	switch deed {
	case "change image":
		c.Image, edited[c.Name] = c.Image+"x", true
	case "resize":
		c.Resources.Requests[v1.ResourceCPU] = resource.MustParse(pick(d.random, "100m", "200m", "500m", "1500m", "3"))
		edited[c.Name] = edited[c.Name] || len(c.ResizePolicy) > 0
	case "debug":
		pod.Spec.EphemeralContainers = append(pod.Spec.EphemeralContainers, v1.EphemeralContainer{EphemeralContainerCommon: v1.EphemeralContainerCommon(
			program(fmt.Sprint("debug", len(pod.Spec.EphemeralContainers)), pick(d.random, 0, time.Second), 0))})
	case "relabel":
		pod.Labels["version"] = fmt.Sprint(pod.Generation)
	}
}

// accident needs the world's lock.
func (d *director) accident(pod *v1.Pod, deed string) {
	if d.agent != nil && (deed == "crash" || deed == "reboot") {
		d.agent.crash()
	}
	switch runs := d.running(pod.UID); {
	case deed == "kill container" && len(runs) > 0:
		d.exit(pick(d.random, runs...), 137)
	case deed == "sicken container" && len(runs) > 0:
		run := pick(d.random, runs...)
		c, _ := podspec.Container(pod, run.name())
		run.sick = c.LivenessProbe != nil
	case deed == "kill sandbox":
		for _, s := range d.sandboxes {
			if s.uid() == pod.UID {
				d.halt(s)
			}
		}
	case deed == "reboot":
		d.boots++
		for _, c := range d.containers {
			d.exit(c, 255)
		}
		for _, s := range d.sandboxes {
			d.halt(s)
		}
		clear(d.mounted)
		clear(d.cgroups)
	}
}

// invent makes up a pod. None of its containers fails for ever, so that it can settle.
func (d *director) invent(name string) *v1.Pod {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID(fmt.Sprint(name, d.made)), Generation: 1, Labels: map[string]string{}},
		Spec: v1.PodSpec{
			RestartPolicy: pick(d.random, v1.RestartPolicyAlways, v1.RestartPolicyOnFailure, v1.RestartPolicyNever), DNSPolicy: v1.DNSNone,
			TerminationGracePeriodSeconds: new(pick[int64](d.random, 1, 10, 30)),
		},
		Status: v1.PodStatus{Phase: v1.PodPending},
	}
	if d.oneIn(4) {
		pod.Labels[deviceLabel] = pick(d.random, "one", "one", "one", "one", "none")
	}
	if d.oneIn(16) {
		pod.Spec.ActiveDeadlineSeconds = new(pick[int64](d.random, 1, 5))
	}
	for i := range pick(d.random, 0, 0, 1, 1, 2, 3) {
		if d.oneIn(2) {
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, d.inventContainer(pod, fmt.Sprint("init", i), podspec.Init))
		} else {
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, d.inventContainer(pod, fmt.Sprint("side", i), podspec.Sidecar))
		}
	}
	for i := range pick(d.random, 1, 1, 2) {
		pod.Spec.Containers = append(pod.Spec.Containers, d.inventContainer(pod, fmt.Sprint("app", i), podspec.App))
	}
	d.inventPolicies(pod)
	d.inventRestartOfAll(pod)
	return pod
}

// inventPolicies gives the containers of a few pods restart policies and rules of their own. It has its own dice,
// so that it changes no other history.
func (d *director) inventPolicies(pod *v1.Pod) {
	var dice *rand.Rand
	d.do(func() { dice = d.dice("policies", string(pod.UID)) })
	if d.luck == nil || dice.IntN(6) != 0 {
		return
	}
	for c, role := range podspec.Containers(pod) {
		if role == podspec.Sidecar || dice.IntN(4) == 0 {
			continue
		}
		c.RestartPolicy = new(pick(dice, v1.ContainerRestartPolicyNever, v1.ContainerRestartPolicyNever, v1.ContainerRestartPolicyOnFailure))
		// A container that ends by itself would never settle under Always. Its command starts with how long it lasts.
		if role == podspec.App && strings.HasPrefix(c.Command[0], "0 ") && dice.IntN(4) == 0 {
			c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
		}
		if dice.IntN(3) == 0 {
			c.RestartPolicyRules = []v1.ContainerRestartRule{{
				Action:    v1.ContainerRestartRuleActionRestart,
				ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: v1.ContainerRestartRuleOnExitCodesOpNotIn, Values: []int32{0}},
			}}
		}
	}
}

func (d *director) inventContainer(pod *v1.Pod, name string, role podspec.Role) v1.Container {
	acts := conduct{crashes: pick[uint32](d.random, 0, 0, 0, 0, 0, 0, 1, 2), lingers: pick(d.random, time.Millisecond, 300*time.Millisecond, time.Hour), termCode: pick[int32](d.random, 0, 143)}
	if role == podspec.Init || role == podspec.App && pod.Spec.RestartPolicy != v1.RestartPolicyAlways && d.oneIn(2) {
		acts.lasts = pick(d.random, time.Millisecond, 100*time.Millisecond, 2*time.Second)
	}
	c := v1.Container{Name: name, Image: "image", Command: acts.command()}
	c.Resources.Requests = v1.ResourceList{v1.ResourceCPU: resource.MustParse(pick(d.random, "100m", "100m", "500m"))}
	if d.luck != nil && d.luck.IntN(3) == 0 {
		c.Env, c.TerminationMessagePath = variables(), v1.TerminationMessagePathDefault
	}
	if role == podspec.Init {
		return c
	}
	if role == podspec.Sidecar {
		c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	}
	if pod.Spec.RestartPolicy != v1.RestartPolicyNever && d.oneIn(4) {
		c.ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceCPU, RestartPolicy: v1.RestartContainer}}
	}
	probe := func(kind string) *v1.Probe {
		if !d.oneIn(4) {
			return nil
		}
		return &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{kind}}}, FailureThreshold: 1}
	}
	hook := func(kind string) *v1.LifecycleHandler {
		return pick(d.random, nil, nil, nil, nil, &v1.LifecycleHandler{Exec: &v1.ExecAction{Command: []string{kind}}}, &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: 2}})
	}
	c.StartupProbe, c.ReadinessProbe, c.LivenessProbe = probe("startupProbe"), probe("readinessProbe"), probe("livenessProbe")
	c.Lifecycle = &v1.Lifecycle{PostStart: hook("postStart"), PreStop: hook("preStop")}
	return c
}

// leftovers lists what remains on a node that should have no pod. It needs the world's lock.
func (w *world) leftovers() string {
	var left []string
	count := func(what string, n int) {
		if n > 0 {
			left = append(left, fmt.Sprint(n, " ", what))
		}
	}
	count("pods", len(w.pods))
	count("sandboxes", len(w.sandboxes))
	count("containers", len(w.containers))
	count("mounts", len(w.mounted))
	count("folders", len(w.folders))
	count("cgroups", len(w.cgroups))
	count("devices", len(w.devices))
	count("workers", len(w.pool.allWorkers()))
	if len(left) > 0 {
		return strings.Join(left, ", ")
	}
	for uid := range w.lives {
		if w.pool.allocator.Get(uid).Pod != nil {
			left = append(left, "the allocation of "+string(uid))
		}
	}
	left = slices.AppendSeq(left, maps.Keys(w.agent.tracked))
	for _, life := range w.lives {
		for _, run := range life.latest {
			if _, probed := w.agent.probes.Result(run.Id); probed {
				left = append(left, "the probes of "+run.Id)
			}
		}
	}
	for _, folder := range []string{"/pods/", "/logs/", "/links/"} {
		entries, _ := os.ReadDir(w.root + folder) // one that was never made is empty
		for _, entry := range entries {
			left = append(left, folder+entry.Name())
		}
	}
	return strings.Join(left, ", ")
}

// checkGoroutines looks for one that still works for a pod. Stacks are costly, so it counts first.
func (d *director) checkGoroutines(atRest int) {
	if runtime.NumGoroutine() <= atRest {
		return
	}
	stacks := make([]byte, 1<<18)
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		if strings.Contains(stack, "(*worker)") || strings.Contains(stack, "(*Publisher)") || strings.Contains(stack, "(*Scheduler).try") {
			d.do(func() { d.violate(noLeak, "a goroutine is left:\n%s", stack) })
		}
	}
}

func TestHistoriesThatOnceFailed(t *testing.T) {
	for seed, fault := range map[uint64]string{25313: "a refused resize made a size that was in doubt count as known"} {
		for range 5 {
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(scratch(t), seed)
				(&director{rig: &rig{world: w, t: t}, random: w.dice("director", "")}).play()
				if w.violation != "" {
					t.Errorf("seed %d, in which %s: %s", seed, fault, w.violation)
				}
			})
		}
	}
}
