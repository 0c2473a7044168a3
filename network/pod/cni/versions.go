package cni

import (
	"context"
	"os"
)

// A versionRunner is a runner for the VERSION command alone. It runs a plugin again only if that failed, or if the
// binary has changed. It is not safe for concurrent use.
type versionRunner struct {
	runner
	answers map[string]versionAnswer
}

type versionAnswer struct {
	binary os.FileInfo
	output []byte
}

func (v *versionRunner) ExecPlugin(ctx context.Context, path string, input []byte, environment []string) ([]byte, error) {
	binary, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if last, known := v.answers[path]; known && os.SameFile(last.binary, binary) && last.binary.Size() == binary.Size() && last.binary.ModTime().Equal(binary.ModTime()) {
		return last.output, nil
	}
	output, err := v.runner.ExecPlugin(ctx, path, input, environment)
	if err != nil {
		return nil, err
	}
	if v.answers == nil {
		v.answers = map[string]versionAnswer{}
	}
	v.answers[path] = versionAnswer{binary, output}
	return output, nil
}
