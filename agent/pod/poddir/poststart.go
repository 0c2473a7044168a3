package poddir

import "os"

// MarkPostStart records that an instance's postStart hook has not ended. Neither the runtime nor the
// status can tell a restarted agent that, and an interrupted hook may leave a container unfit for use.
func (d Dir) MarkPostStart(container, id string) error {
	return os.WriteFile(d.postStartFile(container), []byte(id), 0o600)
}

// UnmarkPostStart records that a container's hook has ended.
func (d Dir) UnmarkPostStart(container string) {
	_ = os.Remove(d.postStartFile(container)) // at worst the hook runs twice, which Kubernetes allows
}

// PendingPostStart returns the ID of the instance whose hook has not ended, or "".
func (d Dir) PendingPostStart(container string) string {
	const maxIDLength = 1024
	id, _ := readEnd(d.postStartFile(container), maxIDLength) // with no file, no hook is pending
	return id
}

func (d Dir) postStartFile(container string) string { return d.Path("keelson_poststart_" + container) }
