// Package wake holds what long-running loops wait on: a wake-up signal, a latch, a sleep and a back-off.
package wake

// A Signal wakes a loop so that it reads its inputs again. Sending never blocks, and pending sends are coalesced.
type Signal chan struct{}

// New returns a signal that has not been sent.
func New() Signal { return make(Signal, 1) }

// Send wakes the receiver, now or when it next waits.
func (s Signal) Send() {
	select {
	case s <- struct{}{}:
	default:
	}
}
