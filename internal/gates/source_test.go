package gates

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"
)

// gatesRead returns a file of the product for each gate that it reads.
func gatesRead(t *testing.T) map[string]string {
	t.Helper()
	read, product, call := map[string]string{}, os.DirFS("../.."), regexp.MustCompile(`\.(?:On|TurnedOff)\(([^)]+)\)`)
	err := fs.WalkDir(product, ".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") || strings.HasPrefix(path, "test/") {
			return err
		}
		code, err := fs.ReadFile(product, path)
		for _, match := range call.FindAllStringSubmatch(string(code), -1) {
			read[strings.Trim(match[1], `"`)] = path
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return read
}

func TestTheTableAndTheCodeAgreeOnWhatIsHonoured(t *testing.T) {
	read := gatesRead(t)
	for name, path := range read {
		if g, found := table()[name]; !found {
			t.Errorf("%s reads %s, which is not a string literal that names a row", path, name)
		} else if g.outcome == ignored {
			t.Errorf("%s reads %s, which the table calls ignored", path, name)
		}
	}
	for name, g := range table() {
		if g.outcome == honoured && read[name] == "" {
			t.Errorf("the table calls %s honoured, and nothing reads it", name)
		}
	}
}
