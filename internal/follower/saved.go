package follower

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"keelson/internal/atomicfile"
	"keelson/internal/textfile"
	"keelson/internal/version"
)

// fileIn returns the file that holds the API server's last version, as one line such as v1.36.3.
func fileIn(rootDir string) string { return filepath.Join(rootDir, "keelson_release") }

func save(file string, server version.Kubernetes) error {
	return atomicfile.Write(file, []byte(server.String()+"\n"), 0o644)
}

// Restore follows the version that was last saved in rootDir, if there is one.
func Restore(rootDir string, current *version.Current) error {
	text, err := textfile.Read(fileIn(rootDir), 1<<10)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	server, err := version.Parse(strings.TrimSpace(string(text)))
	if err != nil {
		return fmt.Errorf("%s: %w", fileIn(rootDir), err)
	}
	current.Follow(server)
	return nil
}
