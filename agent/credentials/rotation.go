package credentials

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"hash/crc32"
	"math"
	"net"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// maxSleep limits each wait, because the clock may be set or the files replaced in the meantime.
const maxSleep = time.Minute

// certNames are the subject and the subject alternative names that a certificate must have.
type certNames struct {
	node string
	// hosts holds DNS names and IP addresses, sorted.
	hosts []string
}

func (n certNames) equal(other certNames) bool {
	return n.node == other.node && slices.Equal(n.hosts, other.hosts)
}

func (n certNames) template() *x509.CertificateRequest {
	t := &x509.CertificateRequest{Subject: pkix.Name{CommonName: "system:node:" + n.node, Organization: []string{"system:nodes"}}}
	for _, host := range n.hosts {
		if ip := net.ParseIP(host); ip != nil {
			t.IPAddresses = append(t.IPAddresses, ip)
		} else {
			t.DNSNames = append(t.DNSNames, host)
		}
	}
	return t
}

// coveredBy reports whether a certificate has all the names. It may have more.
func (n certNames) coveredBy(leaf *x509.Certificate) bool {
	subject := n.template().Subject
	return leaf.Subject.CommonName == subject.CommonName && slices.Contains(leaf.Subject.Organization, subject.Organization[0]) &&
		!slices.ContainsFunc(n.hosts, func(host string) bool { return leaf.VerifyHostname(host) != nil })
}

// An issuedCert is a certificate that this process obtained, with the names that it requested.
type issuedCert struct {
	leaf      *x509.Certificate
	requested certNames
	at        time.Time
}

// renewAt returns when to rotate a certificate. The zero time means at once.
func renewAt(leaf *x509.Certificate, want certNames, last issuedCert) time.Time {
	if leaf == nil {
		return time.Time{}
	}
	// If the signer has just omitted a name, requesting it again at once would loop forever.
	justIssued := leaf.Equal(last.leaf) && want.equal(last.requested)
	if !justIssued && !want.coveredBy(leaf) {
		return time.Time{}
	}
	// Rotate at 70% to 90% of the lifetime, so that nodes that joined together do not rotate together.
	share := 0.7 + 0.2*float64(crc32.ChecksumIEEE(leaf.Raw))/math.MaxUint32
	due := leaf.NotBefore.Add(time.Duration(share * float64(leaf.NotAfter.Sub(leaf.NotBefore))))
	// A short-lived, backdated certificate can already be past that point when it is issued.
	if earliest := last.at.Add(max(leaf.NotAfter.Sub(last.at)/2, time.Second)); justIssued && due.Before(earliest) {
		return earliest
	}
	return due
}

func expired(leaf *x509.Certificate) bool { return leaf != nil && time.Now().After(leaf.NotAfter) }

// ttlGauge reports the remaining lifetime of the current certificate, which may be nil.
func ttlGauge(role string, current func() *x509.Certificate) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "kubelet_certificate_manager_" + role + "_ttl_seconds",
		Help: "Seconds until the " + role + " certificate expires: negative if it has, and +Inf if there is none.",
	}, func() float64 {
		if leaf := current(); leaf != nil {
			return math.Trunc(time.Until(leaf.NotAfter).Seconds())
		}
		return math.Inf(1)
	})
}
