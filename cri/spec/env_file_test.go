package spec

import (
	"context"
	"fmt"
	"io/fs"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

// fromFiles returns the environment of a container with these variables. Each reading of a file finds a higher N.
func fromFiles(t *testing.T, variables ...string) (map[string]string, error) {
	pod, reads := podFrom(t, "containers: [{env: ["+strings.Join(variables, ", ")+"]}]"), 0
	env, err := Environment(t.Context(), Node{}, pod, &pod.Spec.Containers[0], nil, objects{},
		func(_ context.Context, _ *v1.Pod, _, path string, limit int64) ([]byte, error) {
			switch reads++; {
			case path == "env":
				return fmt.Appendf(nil, "N='%d'\nREF='$(A)'\nEMPTY=''\nNUL='secret\x00'\n", reads), nil
			case path == "torn":
				return []byte("GOOD='yes'\nBAD=secret\n"), nil
			case path == "closed":
				return nil, fs.ErrPermission
			case strings.HasPrefix(path, "full"):
				return []byte(strings.Repeat("#"+strings.Repeat(" ", 1022)+"\n", int(limit>>10))), nil
			}
			return nil, fs.ErrNotExist
		})
	return EnvMap(env), err
}

func fileKey(name, path, key string, optional bool) string {
	return fmt.Sprintf("{name: %s, valueFrom: {fileKeyRef: {volumeName: v, path: %s, key: %q, optional: %t}}}", name, path, key, optional)
}

func TestVariablesComeFromOneVersionOfAFile(t *testing.T) {
	got, err := fromFiles(t, fileKey("A", "env", "N", false), fileKey("B", "env", "N", false), fileKey("C", "env", "REF", false),
		"{name: D, value: $(A)}", fileKey("D", "env", "ABSENT", true), fileKey("E", "env", "EMPTY", true),
		fileKey("F", "absent", "N", true), fileKey("G", "torn", "GOOD", false))
	if err != nil {
		t.Fatal(err)
	}
	same(t, got, map[string]string{"A": "1", "B": "1", "C": "$(A)", "D": "1", "G": "yes"})
}

func TestAnEnvFilesErrorNamesTheFileAndKeyAndNoValue(t *testing.T) {
	var many []string
	for i := range 7 {
		many = append(many, fileKey("A", fmt.Sprint("full", i), "K", true))
	}
	for variables, want := range map[string]string{
		fileKey("A", "env", "K", false):     `variable "A": environment variable key "K" not found in file "env" of volume "v"`,
		fileKey("A", "env", "EMPTY", false): "or its value is empty",
		fileKey("A", "env", "NUL", false):   `key "NUL" in env file "env" of volume "v" has a NUL byte`,
		fileKey("A", "absent", "K", false):  `cannot read key "K" from env file "absent" of volume "v": file does not exist`,
		fileKey("A", "closed", "K", true):   "permission denied",
		fileKey("A", "torn", "BAD", true):   "line 2: the value must be in single quotes",
		strings.Join(many, ", "):            "exceed 6 MiB",
	} {
		_, err := fromFiles(t, variables)
		if fails(t, err, want); strings.Contains(fmt.Sprint(err), "secret") {
			t.Errorf("the error quotes a value: %v", err)
		}
	}
}
