// Package wake owns the signal that tells a loop to look at its inputs again.
package wake

// A Signal carries no data, so a sender never blocks and many sends make one wake-up.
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
