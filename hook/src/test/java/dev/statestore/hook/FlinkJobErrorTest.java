package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.statestore.hook.FlinkStubs.Graph;
import dev.statestore.hook.FlinkStubs.JobMaster;
import dev.statestore.hook.FlinkStubs.Vertex;
import java.util.List;
import java.util.Map;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** The job's partition runs in a reserve slot, and its route moves it to the free slot of worker c. */
final class FlinkJobErrorTest extends HookTestBase {
    private static final List<String> ROUTE = List.of("br", "c", "b");

    private final JobMaster jobMaster = new JobMaster();
    private FlinkJob job;

    @BeforeEach
    void startJob() throws Exception {
        job = new FlinkJob(jobMaster);
        FlinkJob.JOBS.add(job);
        job.takeover.lastOfferNs -= TimeUnit.MINUTES.toNanos(1);
        jobMaster.allocations.addAll(List.of("br", "c1"));
        jobMaster.graph = new Graph(List.of(new Vertex("br")));
        RouteServer.routes = Map.of("job/br", ROUTE);
        RouteServer.lastOperatorRequestNs = System.nanoTime();
    }

    @AfterEach
    void stopJob() {
        FlinkJob.JOBS.clear();
        RouteServer.routes = Map.of();
    }

    private List<String> findRoute(FlinkJob owner) throws Exception {
        return owner.findRoute(FlinkPartition.fromExecutionGraph(jobMaster.graph).getFirst());
    }

    private void runAction(FlinkJob.Action action) {
        job.scheduleAction(0, action);
        jobMaster.mainThread.runTasks();
    }

    private void failPoll() {
        jobMaster.statusFailure = new IllegalStateException("terminating");
        runAction(job.rebalance::pollJob);
        jobMaster.statusFailure = null;
    }

    private void expireError() {
        job.errorExpiryNs -= TimeUnit.SECONDS.toNanos(30);
    }

    /** Returns the report, after the job's main thread has received the request and {@code onRequest} has run. */
    private String fetchReport(Runnable onRequest) throws Exception {
        FutureTask<String> report = new FutureTask<>(FlinkJobReport::formatFields);
        Thread.ofVirtual().start(report);
        while (jobMaster.mainThread.tasks.isEmpty()) {
            Thread.sleep(1);
        }
        onRequest.run();
        return report.get(5, TimeUnit.SECONDS);
    }

    @Test
    void transientErrorDisablesRoutesOfOneJobUntilItExpires() throws Exception {
        failPoll();
        assertNull(Agent.status.getError());
        assertEquals(List.of(), findRoute(job));
        assertEquals(ROUTE, findRoute(new FlinkJob(new JobMaster())));
        expireError();
        assertEquals(ROUTE, findRoute(job));
    }

    @Test
    void reportContainsTransientErrorUntilItExpires() throws Exception {
        failPoll();
        jobMaster.status = "RESTARTING";
        assertEquals("\"jobs\":[],\"jobProblems\":{\"job\":\"job job: could not manage the slots: "
                + "java.lang.IllegalStateException: terminating\"}", fetchReport(jobMaster.mainThread::runTasks));
        expireError();
        assertEquals("\"jobs\":[],\"jobProblems\":{}", fetchReport(jobMaster.mainThread::runTasks));
    }

    @Test
    void missingMethodDisablesAllRoutesPermanently() throws Exception {
        runAction(() -> Reflection.callMethod(jobMaster, "removedMethod"));
        expireError();
        assertTrue(String.valueOf(Agent.status.getError()).contains("removedMethod"));
        assertEquals(List.of(), findRoute(new FlinkJob(new JobMaster())));
    }

    @Test
    void pollingContinuesAfterErrorAndRebalancesWhenItExpires() {
        failPoll();
        jobMaster.mainThread.runDelayedTasks();
        assertEquals(0, jobMaster.restartCount);
        expireError();
        jobMaster.mainThread.runDelayedTasks();
        assertEquals(1, jobMaster.restartCount);
    }

    @Test
    void rejectedRebalanceIsRetried() {
        jobMaster.restartFailure = new IllegalStateException("rejected");
        runAction(job.rebalance::pollJob);
        jobMaster.restartFailure = null;
        jobMaster.mainThread.runDelayedTasks();
        expireError();
        jobMaster.mainThread.runDelayedTasks();
        assertEquals(1, jobMaster.restartCount);
    }

    @Test
    void reportDoesNotWaitForStoppedJob() throws Exception {
        assertEquals("\"jobs\":[],\"jobProblems\":{}", fetchReport(() -> FlinkJobHook.onJobStopped(jobMaster)));
    }
}
