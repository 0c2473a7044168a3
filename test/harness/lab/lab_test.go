package lab_test

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/lab/sandbox"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestMain(m *testing.M) {
	name := os.Getenv("LAB_TEST_OWNER")
	if name == "" {
		os.Exit(m.Run())
	}
	// This process is the owner of a cluster, which the test below kills.
	_, err := lab.Up(context.Background(), lab.Options{Name: name, Nodes: []lab.Agent{{}}})
	fmt.Println(err)
	_, _ = os.Stdin.Read(make([]byte, 1))
}

func TestAClusterServesItsOwnerAndDiesWithIt(t *testing.T) {
	if err := sandbox.Check(); err != nil {
		t.Fatal(err)
	}
	name := fmt.Sprint("self", os.Getpid())
	owner := exec.CommandContext(t.Context(), os.Args[0])
	owner.Env, owner.Stderr = append(os.Environ(), "LAB_TEST_OWNER="+name), os.Stderr
	_, err := owner.StdinPipe()
	must(t, err)
	said, err := owner.StdoutPipe()
	must(t, err)
	must(t, owner.Start())
	if line, _ := bufio.NewReader(said).ReadString('\n'); line != "<nil>\n" {
		t.Fatalf("Up: %s", line)
	}
	c, err := lab.Attach(name)
	must(t, err)
	node := c.Nodes[0]

	t.Run("a node's files are its own", func(t *testing.T) {
		path := "/etc/" + name + "/note"
		must(t, node.WriteFile(t.Context(), path, "hello", 0o600))
		if text, err := node.ReadFile(t.Context(), path); text != "hello" {
			t.Errorf("read %q, %v", text, err)
		}
		if _, err := os.Stat(path); err == nil {
			t.Errorf("%s reached the host", path)
		}
	})
	t.Run("a private image needs credentials", func(t *testing.T) {
		digest, err := c.PushImage("private/note:1", registry.Config{}, registry.Layer{"note": {Text: "hello"}})
		must(t, err)
		for credentials, want := range map[string]int{"": http.StatusUnauthorized, registry.User + ":" + registry.Password + "@": http.StatusOK} {
			response, err := node.HTTP(nil).Get(fmt.Sprintf("http://%s%s:%d/v2/private/note/manifests/1", credentials, c.Hub.IP, sandbox.RegistryPort))
			must(t, err)
			must(t, response.Body.Close())
			if response.StatusCode != want || (response.Header.Get("Docker-Content-Digest") == digest) != (want == http.StatusOK) {
				t.Errorf("with %q: %s, %v", credentials, response.Status, response.Header)
			}
		}
	})
	t.Run("daemons restart", func(t *testing.T) {
		before, _ := node.PID(c.Runtime.Daemon())
		must(t, node.RestartRuntime(t.Context()))
		if after, running := node.PID(c.Runtime.Daemon()); !running || after == before {
			t.Errorf("the runtime was %d, and is %d (running: %t)", before, after, running)
		}
	})
	t.Run("the API server can be far away", func(t *testing.T) { testDelay(t, c) })
	t.Run("a missing program is named", func(t *testing.T) {
		err := node.Start(t.Context(), lab.Agent{Kind: lab.Keelson, Program: "/nonesuch"})
		if err == nil || !strings.Contains(err.Error(), "/nonesuch") {
			t.Errorf("Start: %v", err)
		}
	})

	cgroups, err := sandbox.Cgroups(filepath.Join(c.Dir, node.Name))
	must(t, err)
	remains := append(cgroups, node.Path("/etc"), c.Dir)
	must(t, owner.Process.Kill())
	_ = owner.Wait()
	for _, path := range remains {
		for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
			if _, err := os.Stat(path); err != nil {
				break
			}
			if time.Now().After(deadline) {
				t.Fatalf("%s outlived the cluster's owner", path)
			}
		}
	}
}
