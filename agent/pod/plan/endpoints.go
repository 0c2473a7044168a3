package plan

import (
	"time"

	"keelson/cri"
)

// holdForEndpoints keeps the stop signal from a terminating pod while Services may still send it new connections,
// and reports whether it does. The wait counts against the grace period, as a preStop hook does.
func (p *planner) holdForEndpoints(stopping []*cri.Container) bool {
	if p.EndpointTimeout == 0 || p.LeftEndpoints || p.Gone || p.busy(Stop) {
		return false
	}
	var until time.Time
	for _, instance := range stopping {
		local := p.Local[instance.ID]
		if local.KillOrder == nil {
			continue
		}
		// A second or less is what a hard eviction and a forced deletion give.
		order := local.KillOrder
		if local.Signalled || order.Kill || order.Grace <= time.Second {
			return false
		}
		if end := order.Deadline.Add(min(p.EndpointTimeout, order.Grace/4) - order.Grace); until.IsZero() || end.Before(until) {
			until = end
		}
	}
	return p.Now.Before(until) && p.do(Action{Kind: LeaveEndpoints, Deadline: until})
}
