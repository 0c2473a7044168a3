package cluster

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// A sharedDir is a folder that a test shares with its pods on one node, where they
// see it as /board. Pods note there what they do, and wait for files that the test creates with cue.
type sharedDir struct {
	f    *fixture
	node *lab.Node
	// dir is the folder's path on the node.
	dir string
}

func (f *fixture) sharedDir(node *lab.Node) sharedDir {
	f.Helper()
	b := sharedDir{f, node, "/var/lib/cluster-test/" + f.NS}
	f.Must(os.MkdirAll(b.file("."), 0o755))
	return b
}

// note is a script that adds a line to the shared folder's journal.
func note(line string) string { return "echo " + line + " >>/board/journal; " }

// onCue is a script that waits until a file is in the shared folder.
func onCue(name string) string { return "until [ -e /board/" + name + " ]; do sleep 0.1; done; " }

// pod is NewPod with the shared folder in every container.
func (b sharedDir) pod(name string, containers ...v1.Container) *v1.Pod {
	pod := labtest.NewPod(name, b.node)
	pod.Spec.Volumes = []v1.Volume{{Name: "board", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: b.dir}}}}
	pod.Spec.Containers = withSharedDir(containers...)
	return pod
}

func withSharedDir(containers ...v1.Container) []v1.Container {
	for i := range containers {
		containers[i].VolumeMounts = append(containers[i].VolumeMounts, v1.VolumeMount{Name: "board", MountPath: "/board"})
	}
	return containers
}

// file returns the path by which the test reaches a file in the shared folder.
func (b sharedDir) file(name string) string { return b.node.Path(path.Join(b.dir, name)) }

// put writes a file in one step, and returns its path on the node.
func (b sharedDir) put(name, text string) string {
	b.f.Helper()
	b.f.Must(os.WriteFile(b.file(".new"), []byte(text), 0o755))
	b.f.Must(os.Rename(b.file(".new"), b.file(name)))
	return path.Join(b.dir, name)
}

func (b sharedDir) cue(name string) {
	b.f.Helper()
	b.put(name, "")
}

// read returns the lines of a file, which need not exist yet.
func (b sharedDir) read(name string) []string {
	b.f.Helper()
	text, err := os.ReadFile(b.file(name))
	if !errors.Is(err, fs.ErrNotExist) {
		b.f.Must(err)
	}
	return labtest.Lines(string(text))
}

// awaitNotes waits until the journal has all these lines, in any order.
func (b sharedDir) awaitNotes(notes ...string) {
	b.f.Helper()
	b.f.Eventually("notes in the journal", func() error {
		journal := b.read("journal")
		missing := slices.DeleteFunc(slices.Clone(notes), func(n string) bool { return slices.Contains(journal, n) })
		return labtest.Want(len(missing) == 0, "%q lacks %q", journal, missing)
	})
}

// journalIs returns a check that the journal has exactly these lines.
func (b sharedDir) journalIs(notes ...string) func() error {
	return func() error {
		journal := b.read("journal")
		return labtest.Want(slices.Equal(journal, notes), "the journal is %q, want %q", journal, notes)
	}
}
