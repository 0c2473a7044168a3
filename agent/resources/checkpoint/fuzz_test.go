package checkpoint

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
)

type fuzzed struct {
	Entries  map[string]string
	Checksum uint64
}

// FuzzDamagedFiles checks that a file is either used, with a checksum that holds, or set aside whole.
func FuzzDamagedFiles(f *testing.F) {
	entries := map[string]string{"pod": "2-3"}
	whole, err := json.Marshal(fuzzed{entries, Sum(entries)})
	if err != nil {
		f.Fatal(err)
	}
	for _, seed := range [][]byte{whole, whole[:len(whole)/2], bytes.Replace(whole, []byte("2-3"), []byte("2-7"), 1), make([]byte, 64), []byte("null"), {}} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		path := filepath.Join(t.TempDir(), "state")
		if err := os.WriteFile(path, data, 0o600); err != nil {
			t.Fatal(err)
		}
		var read fuzzed
		used, err := Load(path, &read, func(r *fuzzed) error {
			if r.Checksum != Sum(r.Entries) {
				return ErrChecksum
			}
			return nil
		})
		if err != nil || used && read.Entries["pod"] != "2-3" || !used && bytes.Equal(data, whole) {
			t.Fatalf("got %v, used: %t (error: %v)", read, used, err)
		}
		if !used {
			path += ".rejected"
		}
		if kept, err := os.ReadFile(path); err != nil || !bytes.Equal(kept, data) {
			t.Fatalf("%s has %q (error: %v)", path, kept, err)
		}
	})
}
