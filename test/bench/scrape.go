package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"
)

const scrapeEvery = 15 * time.Second

// A scraper reads a node as metrics-server and Prometheus do: compressed, over connections that it keeps.
type scraper struct {
	client  *http.Client
	kubelet string
}

func (c *candidate) newScraper() (scraper, error) {
	admin := rest.CopyConfig(c.api.Cluster.Config)
	admin.Insecure, admin.CAData, admin.ServerName = true, nil, "" // the kubelet signs its own certificate
	config, err := rest.TLSConfigFor(admin)
	return scraper{&http.Client{Transport: &http.Transport{DialContext: c.node.Dial, TLSClientConfig: config}}, "https://" + c.node.IP + ":10250"}, err
}

func (s scraper) get(ctx context.Context, url string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	reply, err := s.client.Do(request)
	if err != nil {
		return nil, err
	}
	body, err := io.ReadAll(reply.Body)
	if reply.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", url, reply.Status)
	}
	return body, errors.Join(err, reply.Body.Close())
}

// scrape reads each route once, and fails if one that is about containers lacks any of so many pods.
func (s scraper) scrape(ctx context.Context, pods int) error {
	for _, route := range []struct {
		url     string
		perPods bool
	}{
		{s.kubelet + "/metrics/resource", true}, {s.kubelet + "/metrics/cadvisor", true},
		{s.kubelet + "/metrics", false}, {s.kubelet + "/metrics/probes", false}, {"http://127.0.0.1:10249/metrics", false},
	} {
		body, err := s.get(ctx, route.url)
		if err != nil {
			return err
		}
		found := 0
		for line := range bytes.Lines(body) {
			if bytes.HasPrefix(line, []byte("container_memory_working_set_bytes{")) && bytes.Contains(line, []byte(`container="app"`)) {
				found++
			}
		}
		if route.perPods && found < pods {
			return fmt.Errorf("%s has the memory of %d containers, want %d", route.url, found, pods)
		}
	}
	return nil
}

// profiled calls do. With -profiles, it saves Keelson's use of the CPU from then on, and of the heap after that.
func (c *candidate) profiled(ctx context.Context, name string, length time.Duration, do func() error) error {
	if c.name != keelson || c.profiles == "" {
		return do()
	}
	s, err := c.newScraper()
	if err != nil {
		return err
	}
	save := func(kind, route string) error {
		body, err := s.get(ctx, s.kubelet+"/debug/pprof/"+route)
		return errors.Join(err, c.keep(name+"."+kind, body))
	}
	var group errgroup.Group
	group.Go(func() error { return save("cpu", fmt.Sprint("profile?seconds=", int(length.Seconds()))) })
	group.Go(do)
	return errors.Join(group.Wait(), save("heap", "heap"))
}

// saveLog keeps the agent's log beside the profiles.
func (c *candidate) saveLog() error {
	if c.profiles == "" {
		return nil
	}
	text, err := c.node.Log()
	return errors.Join(err, c.keep(c.name+".log", []byte(text)))
}

func (c *candidate) keep(name string, content []byte) error {
	return errors.Join(os.MkdirAll(c.profiles, 0o755), os.WriteFile(filepath.Join(c.profiles, name), content, 0o644))
}
