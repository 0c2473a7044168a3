package agent

type deviceParts struct{}

func (a *Agent) wireDevices() error { return nil }
