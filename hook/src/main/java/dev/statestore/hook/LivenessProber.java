package dev.statestore.hook;

import java.io.IOException;
import java.net.ConnectException;
import java.net.InetSocketAddress;
import java.nio.channels.SocketChannel;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;

/**
 * Distinguishes a dead node from a paused JVM. Once a second, the prober opens a TCP connection to a closed port of
 * each worker. The worker's kernel resets that connection even while the JVM is paused, and stops answering only when
 * the node dies.
 */
final class LivenessProber {
    interface LossHandler {
        void onLoss(String reason) throws Exception;
    }

    /** Nothing listens on this port, so a probe costs the worker no work and fills no accept queue. */
    private static final int PROBE_PORT = 9752;
    private static final long PROBE_INTERVAL_MS = 1_000;

    private final Map<Object, Worker> workers = new ConcurrentHashMap<>();
    private final int timeoutSeconds;

    static final class Worker {
        final Object id;
        final String host;
        final LossHandler handler;
        InetSocketAddress address;
        /** Stays false if a network policy drops the probes. Only the engine's heartbeat timeout then applies. */
        boolean hasAnswered;
        /** Counts rounds instead of elapsed time, so that a pause of this JVM adds at most one. */
        int missedRounds;

        Worker(Object id, String host, LossHandler handler) {
            this.id = id;
            this.host = host;
            this.handler = handler;
        }
    }

    LivenessProber(int timeoutSeconds) {
        this.timeoutSeconds = timeoutSeconds;
    }

    static LivenessProber start(int timeoutSeconds) {
        LivenessProber prober = new LivenessProber(timeoutSeconds);
        Thread thread = new Thread(prober::runProbeLoop, "statestore-liveness");
        thread.setDaemon(true);
        thread.start();
        return prober;
    }

    void addWorker(Object id, String host, LossHandler handler) {
        workers.put(id, new Worker(id, host, handler));
    }

    void removeWorker(Object id) {
        workers.remove(id);
    }

    private void runProbeLoop() {
        while (true) {
            try {
                Map<Worker, Boolean> answers = probeWorkers();
                for (Worker worker : findLostWorkers(answers)) {
                    String reason = "the node of worker " + worker.id + " (" + worker.host
                            + ") has not answered TCP probes for " + timeoutSeconds + " s";
                    if (workers.remove(worker.id, worker)) {
                        System.err.println("statestore: " + reason);
                        worker.handler.onLoss(reason);
                    }
                }
            } catch (InterruptedException interrupted) {
                return;
            } catch (Throwable failure) {
                Agent.status.recordFailure("could not probe the workers", failure);
            }
        }
    }

    /** Runs one round. A worker is absent from the result if this JVM could not send its probe. */
    private Map<Worker, Boolean> probeWorkers() throws InterruptedException, IOException {
        Map<Worker, Boolean> answers = new HashMap<>();
        Map<Worker, SocketChannel> channels = new HashMap<>();
        try {
            for (Worker worker : workers.values()) {
                if (worker.address == null || worker.address.isUnresolved()) {
                    worker.address = new InetSocketAddress(worker.host, PROBE_PORT);
                }
                try {
                    SocketChannel channel = SocketChannel.open();
                    channels.put(worker, channel);
                    channel.configureBlocking(false);
                    channel.connect(worker.address);
                } catch (ConnectException reset) {
                    answers.put(worker, true);
                } catch (IOException | RuntimeException notSent) {
                    // A missing file descriptor, route or address does not show whether the worker is alive.
                }
            }
            Thread.sleep(PROBE_INTERVAL_MS);
            channels.forEach((worker, channel) -> {
                if (channel.isConnectionPending() || channel.isConnected()) {
                    answers.put(worker, isAnswered(channel));
                }
            });
            return answers;
        } finally {
            for (SocketChannel channel : channels.values()) {
                channel.close();
            }
        }
    }

    private static boolean isAnswered(SocketChannel channel) {
        try {
            return channel.finishConnect();
        } catch (IOException failure) {
            // Any other exception reports an ICMP error from a router, and not a reset from the worker.
            return failure instanceof ConnectException;
        }
    }

    /** Records one round of {@code answers}, and returns the workers that have reached the timeout. */
    List<Worker> findLostWorkers(Map<Worker, Boolean> answers) {
        answers.forEach((worker, isAnswered) -> worker.hasAnswered |= isAnswered);
        answers.keySet().removeIf(worker -> !worker.hasAnswered);
        long unresponsiveCount = answers.values().stream().filter(isAnswered -> !isAnswered).count();
        // If most workers stop answering in the same round, this JVM's network is the more likely fault.
        boolean isPartitioned = unresponsiveCount > 1 && 2 * unresponsiveCount > answers.size();
        List<Worker> lostWorkers = new ArrayList<>();
        answers.forEach((worker, isAnswered) -> {
            worker.missedRounds = isAnswered || isPartitioned ? 0 : worker.missedRounds + 1;
            // The last answer arrived at the start of the round before the first missed one, hence the + 1.
            if (worker.missedRounds + 1 >= timeoutSeconds) {
                lostWorkers.add(worker);
            }
        });
        return lostWorkers;
    }
}
