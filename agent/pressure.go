package agent

type pressureParts struct{}

func (a *Agent) wirePressure() error { return nil }
