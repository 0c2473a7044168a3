package poddir

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// LogDirs finds the pods' log folders under root, which are named <namespace>_<name>_<uid>, and returns their paths by UID.
func LogDirs(root string) (map[types.UID][]string, error) {
	entries, err := os.ReadDir(root)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	dirs := map[types.UID][]string{}
	for _, entry := range entries {
		if parts := strings.Split(entry.Name(), "_"); entry.IsDir() && len(parts) == 3 && parts[2] != "" {
			uid := types.UID(parts[2])
			dirs[uid] = append(dirs[uid], filepath.Join(root, entry.Name()))
		}
	}
	return dirs, nil
}
