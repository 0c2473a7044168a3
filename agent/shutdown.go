package agent

func (a *Agent) wireShutdown() error { return nil }
