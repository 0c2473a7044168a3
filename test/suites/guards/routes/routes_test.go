package routes

import (
	"bytes"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"keelson/test/harness/repo"
)

// A ServeMux cannot list its patterns, so they are taken from the files that fill one.
func TestEveryPatternInTheProductIsListed(t *testing.T) {
	checkout, err := repo.Root()
	if err != nil {
		t.Fatal(err)
	}
	found := 0
	err = filepath.WalkDir(checkout, func(path string, _ fs.DirEntry, err error) error {
		if path == filepath.Join(checkout, "test") {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		source, err := os.ReadFile(path)
		if err != nil || !bytes.Contains(source, []byte("ServeMux")) && !bytes.Contains(source, []byte("]http.Handler{")) {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, source, 0)
		if err != nil {
			return err
		}
		for _, p := range patterns(file) {
			found++
			if !slices.ContainsFunc(All(), p.matches) {
				t.Errorf("%s has the route %q: add it to All", path, p.method+" "+p.path)
			}
		}
		return nil
	})
	if err != nil || found < len(All())/2 {
		t.Fatalf("found only %d patterns (error: %v)", found, err)
	}
}

// A pattern is a route as the source spells it. A piece is joined to more at run time.
type pattern struct {
	method, path string
	piece        bool
}

func (p pattern) matches(r Route) bool {
	switch {
	case p.method != "" && p.method != r.Method:
		return false
	case p.piece || strings.HasSuffix(p.path, "/"):
		return strings.Contains(r.Path, p.path)
	default:
		return p.path == strings.TrimSuffix(r.Path, "/")
	}
}

func patterns(file *ast.File) (found []pattern) {
	spelling := regexp.MustCompile(`^(?:([A-Z]*) )?(/\S+)$`)
	ast.PreorderStack(file, nil, func(node ast.Node, stack []ast.Node) bool {
		literal, ok := node.(*ast.BasicLit)
		if !ok || literal.Kind != token.STRING {
			return true
		}
		text, _ := strconv.Unquote(literal.Value) // the parser has checked it
		_, joined := stack[len(stack)-1].(*ast.BinaryExpr)
		if m := spelling.FindStringSubmatch(text); m != nil {
			found = append(found, pattern{m[1], m[2], joined || strings.HasPrefix(m[2], "/{")})
		} else if namesAFunction(stack) {
			found = append(found, pattern{path: "/" + text, piece: true})
		}
		return true
	})
	return found
}

// namesAFunction reports whether a literal with these ancestors is a key in a map of functions.
func namesAFunction(stack []ast.Node) bool {
	table, ok := stack[len(stack)-2].(*ast.CompositeLit)
	if !ok {
		return false
	}
	kind, ok := table.Type.(*ast.MapType)
	if ok {
		_, ok = kind.Value.(*ast.FuncType)
	}
	return ok
}
