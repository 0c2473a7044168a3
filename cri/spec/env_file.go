package spec

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/envfile"
)

// maxEnvFile is the most bytes of one file. Each file also counts toward maxText, which bounds the work of all together.
const maxEnvFile = 1 << 20

// A ReadFile reads a file of at most limit bytes in one of a pod's emptyDir volumes.
type ReadFile func(ctx context.Context, pod *v1.Pod, volume, path string, limit int64) ([]byte, error)

type volumePath struct{ volume, path string }

// An envFile holds the values that a file gave, and the error that kept it from giving more.
type envFile struct {
	values map[string]string
	err    error
}

// fileKeys returns the keys that a container takes from files.
func fileKeys(c *v1.Container) map[string]bool {
	keys := map[string]bool{}
	for _, variable := range c.Env {
		if from := variable.ValueFrom; from != nil && from.FileKeyRef != nil {
			keys[from.FileKeyRef.Key] = true
		}
	}
	return keys
}

func (e *environment) addFileKey(ctx context.Context, name string, ref *v1.FileKeySelector) error {
	file, where := e.file(ctx, volumePath{ref.VolumeName, ref.Path}), fmt.Sprintf("file %q of volume %q", ref.Path, ref.VolumeName)
	optional := ptr.Deref(ref.Optional, false)
	switch value, found := file.values[ref.Key]; {
	case value != "": // as in stock, an empty value counts as none
		if problem := unfit(value); problem != "" {
			return fmt.Errorf("variable %q: key %q in env %s %s", name, ref.Key, where, problem)
		}
		return e.set(name, value, origin{})
	case !found && file.err != nil && (!optional || !errors.Is(file.err, fs.ErrNotExist)):
		return fmt.Errorf("variable %q: cannot read key %q from env %s: %w", name, ref.Key, where, file.err)
	case optional:
		return nil
	default:
		return fmt.Errorf("variable %q: environment variable key %q not found in %s, or its value is empty", name, ref.Key, where)
	}
}

// file reads each file once, so that all its keys come from one version.
func (e *environment) file(ctx context.Context, at volumePath) envFile {
	file, read := e.files[at]
	if read {
		return file
	}
	text, err := e.readFile(ctx, e.pod, at.volume, at.path, maxEnvFile)
	if e.bytesLeft -= len(text); err != nil {
		file.err = err
	} else if e.bytesLeft < 0 {
		file.err = fmt.Errorf("the environment and its files exceed %d MiB", maxText>>20)
	} else {
		file.values, file.err = envfile.Parse(string(text), e.fileKeys)
	}
	e.files[at] = file
	return file
}
