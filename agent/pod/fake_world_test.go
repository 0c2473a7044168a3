package pod

import (
	"context"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	callTimeout = time.Minute
	// minGracePeriod is what a container gets between SIGTERM and SIGKILL once its grace period has run out.
	minGracePeriod = 2 * time.Second
	// longestHang outlasts every deadline that the agent sets on a call to create something.
	longestHang = 150 * time.Second
)

// A world is the runtime, the API server and the disk, which outlive an agent. It
// notes a violation when something is done to it that must never be.
type world struct {
	root  string
	seed  uint64
	began time.Time

	mu sync.Mutex
	// faultRate is the share of calls and events that go wrong.
	faultRate float64
	// eventless is true of a runtime that has no stream of events.
	eventless bool
	// losesStarts is true of a runtime that often restarts in the course of a start.
	losesStarts bool
	// apiDelay is the round trip to the API server.
	apiDelay time.Duration
	throws   map[throw]uint64
	// pending counts the calls that hang or have yet to take effect.
	pending int
	// late is true during the effect of a call whose caller has given up on it.
	late  bool
	boots int

	serial     int
	sandboxes  []*fakeSandbox
	containers []*fakeContainer
	pods       map[string]*v1.Pod
	lives      map[types.UID]*life
	others
	// What pods hold on the node.
	folders, mounted, devices map[types.UID]bool
	cgroups                   map[types.UID]*v1.Pod
	// starts lists "pod/container" for each process that was started.
	starts []string
	// resizes counts the containers that were resized in place.
	resizes int
	// exempt is the namespace that last left the socket hook, which fails with hookFault.
	exempt       string
	hookFault    error
	verboseCalls int
	// cgroupFault is the kernel's answer to each write to a pod's cgroup.
	cgroupFault error
	// agent and pool are nil while no agent runs.
	agent *process
	pool  *Pool

	history   []entry
	violation string
}

func newWorld(root string, seed uint64) *world {
	return &world{
		root: root, seed: seed, began: time.Now(), throws: map[throw]uint64{}, pods: map[string]*v1.Pod{}, lives: map[types.UID]*life{},
		folders: map[types.UID]bool{}, mounted: map[types.UID]bool{}, devices: map[types.UID]bool{}, cgroups: map[types.UID]*v1.Pod{},
	}
}

func (w *world) do(effect func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	effect()
}

func (w *world) nextID() string { w.serial++; return strconv.Itoa(w.serial) }

// An entry is one line of a history. It is formatted only if the history fails.
type entry struct {
	at                     time.Duration
	what, subject, outcome string
	pod                    *v1.Pod
}

func (w *world) record(e entry) {
	if e.at = time.Since(w.began); w.violation == "" {
		w.history = append(w.history, e)
	}
}

// violate notes the first broken invariant, with which the history ends.
func (w *world) violate(invariant, format string, args ...any) {
	if w.violation == "" {
		w.violation = fmt.Sprintf("invariant %q broken at %s: %s", invariant, time.Since(w.began), fmt.Sprintf(format, args...))
	}
}

func (w *world) story() string {
	var text strings.Builder
	for _, e := range w.history {
		fmt.Fprintf(&text, "%11.4f %s %s %s%s\n", e.at.Seconds(), e.what, e.subject, e.outcome, summary(e.pod))
	}
	return text.String()
}

// A throw names a series of dice. Each kind of call on each subject has its own, so
// that the order in which goroutines arrive at one instant changes nobody's luck.
type throw struct{ what, subject string }

func (w *world) dice(what, subject string) *rand.Rand {
	key, sum := throw{what, subject}, fnv.New64a()
	w.throws[key]++
	_, _ = sum.Write([]byte(what + subject))
	return rand.New(rand.NewPCG(w.seed*0x9e3779b97f4a7c15+w.throws[key], sum.Sum64()))
}

func upTo(dice *rand.Rand, limit time.Duration) time.Duration {
	return time.Duration(dice.Int64N(int64(limit)))
}

func pick[T any](dice *rand.Rand, choices ...T) T { return choices[dice.IntN(len(choices))] }

// A fault is what goes wrong with a call.
type fault string

const (
	fails       fault = "FAILS"
	isRefused   fault = "IS REFUSED"
	losesReply  fault = "LOSES ITS REPLY"
	isSlow      fault = "IS SLOW"
	hangs       fault = "HANGS"
	crashBefore fault = "CRASH BEFORE"
	crashAfter  fault = "CRASH AFTER"
)

var (
	errInjected = grpcstatus.Error(codes.Unavailable, "injected")
	errNotFound = grpcstatus.Error(codes.NotFound, "not found")
)

// A request describes a call.
type request struct {
	what, subject string
	// reads is true if it changes nothing. Such calls are many, so fewer of them go wrong.
	reads bool
	// lingers is true if it may take effect some time after it has been cut.
	lingers bool
	// spoil, if set, is what a cut or a refusal may leave in place of the effect.
	spoil func()
}

// call takes a while, and may suffer any fault. Its effect runs under the world's lock.
func call[R any](ctx context.Context, p *process, r request, effect func() (*R, error)) (*R, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.cut(ctx); err != nil {
		return nil, err
	}
	dice, rate := p.dice(r.what, r.subject), p.faultRate
	pause := 1 + upTo(dice, 20*time.Millisecond)
	if r.reads {
		pause, rate = 1+pause/8, rate/4
	}
	var luck fault
	if dice.Float64() < rate {
		luck = pick(dice, fails, fails, isRefused, losesReply, losesReply, losesReply, isSlow, isSlow, hangs, crashBefore, crashAfter)
		p.record(entry{what: r.what, subject: r.subject, outcome: string(luck)})
	}
	switch luck {
	case isSlow:
		pause = upTo(dice, 3*time.Second)
	case hangs:
		pause = upTo(dice, longestHang)
	case crashBefore:
		p.crash()
	}
	// The runtime's client gives this deadline to a call that has none.
	_, bounded := ctx.Deadline()
	expires := !bounded && pause > callTimeout
	if expires {
		pause = callTimeout
	}
	p.pending++
	p.mu.Unlock()
	p.sleep(ctx, pause, nil)
	p.mu.Lock()
	p.pending--

	apply := func(how string) (*R, error) {
		if !r.reads {
			p.record(entry{what: r.what, subject: r.subject, outcome: how})
		}
		reply, err := effect()
		if err != nil {
			p.record(entry{what: r.what, subject: r.subject, outcome: err.Error()})
		}
		return reply, err
	}
	err := p.cut(ctx)
	if err == nil && expires {
		err = grpcstatus.Error(codes.DeadlineExceeded, "deadline exceeded")
	}
	if err != nil {
		p.abandon(r, dice, func() { _, _ = apply("after it was cut") })
		return nil, err
	}
	if luck == fails {
		return nil, errInjected
	}
	if luck == isRefused {
		if r.spoil != nil && dice.IntN(2) == 0 {
			r.spoil()
		}
		return nil, grpcstatus.Error(codes.Unknown, "refused")
	}
	reply, err := apply("")
	if luck == crashAfter {
		p.crash()
	}
	if luck == crashAfter || luck == losesReply {
		return nil, errInjected
	}
	return reply, err
}

// abandon decides what comes of a call that was cut: nothing, its effect now or later, or half of it.
func (p *process) abandon(r request, dice *rand.Rand, apply func()) {
	switch outcome := dice.IntN(4); {
	case r.reads || p.boot != p.boots:
	case outcome == 0:
		apply()
	case outcome == 1 && r.lingers:
		p.pending++
		time.AfterFunc(upTo(dice, 2*time.Second), func() {
			p.do(func() {
				if p.pending--; p.boot == p.boots {
					p.late = true
					apply()
					p.late = false
				}
			})
		})
	case outcome == 2 && r.spoil != nil:
		p.record(entry{what: r.what, subject: r.subject, outcome: "is spoiled by the cut"})
		r.spoil()
	}
}

// act is a call with no reply.
func act(ctx context.Context, p *process, what string, uid types.UID, effect func()) error {
	_, err := call(ctx, p, request{what: what, subject: string(uid)}, func() (*struct{}, error) {
		effect()
		return nil, nil
	})
	return err
}
