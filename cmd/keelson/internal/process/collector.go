package process

import (
	"runtime"
	"runtime/debug"
	"sync"
	"time"
)

const (
	// The live heap is a few megabytes, so collecting often costs little. At rest it costs less still, since the only
	// garbage is that of scrapes.
	busyGCPercent, restingGCPercent = 50, 20
	// The process is busy once it has had busyCycles collections with less than restAfter between them.
	busyCycles = 4
	restAfter  = 2 * time.Second
)

// A pacer gives the heap room to grow while the process is busy, and takes it back afterwards.
type pacer struct {
	setPercent func(int)
	// release collects, and returns the free memory to the system.
	release func()

	mu     sync.Mutex
	cycles int
	quiet  *time.Timer
}

func paceCollector() {
	p := &pacer{setPercent: func(percent int) { debug.SetGCPercent(percent) }, release: debug.FreeOSMemory}
	p.start()
	afterEachCollection(p.collected)
}

// start counts the process as busy, which it is while it reads the node's state.
func (p *pacer) start() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.setPercent(busyGCPercent)
	p.cycles, p.quiet = busyCycles, time.AfterFunc(restAfter, p.rest)
}

func (p *pacer) collected() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cycles++; p.cycles == busyCycles {
		p.setPercent(busyGCPercent)
	}
	p.quiet.Reset(restAfter)
}

func (p *pacer) rest() {
	p.mu.Lock()
	wasBusy := p.cycles >= busyCycles
	if p.cycles = 0; wasBusy {
		p.setPercent(restingGCPercent)
	}
	p.mu.Unlock()
	if wasBusy {
		p.release()
	}
}

// afterEachCollection leaves an object for each collection to find. It has a pointer, or it could share a block with live ones.
func afterEachCollection(do func()) {
	runtime.AddCleanup(new(*int), func(do func()) {
		do()
		afterEachCollection(do)
	}, do)
}
